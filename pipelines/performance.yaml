# More records and a larger ε buy accuracy. It passes policies/performance.yaml.
name: performance
data:
  synthetic: vitals
  records_per_site: 1500
  partition: {sites: 3}
model:
  name: sentence-transformers/all-MiniLM-L6-v2
  pool_layers: [0, 1]
  rank: 0
training:
  rounds: 20
privacy:
  epsilon: 8
  delta: 1e-5
