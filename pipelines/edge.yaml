# A model for small devices. It passes policies/edge.yaml.
name: edge
data:
  synthetic: vitals
  records_per_site: 600
  partition: {sites: 3}
model:
  name: sentence-transformers/all-MiniLM-L6-v2
  pool_layers: [0, 1]     # an export keeps only the layers that the head reads: one of six
  rank: 0
training:
  rounds: 10
  update_bits: 16         # halves what the sites send
privacy:
  epsilon: 3
  delta: 1e-5
