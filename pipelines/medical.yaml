# Twenty hospitals of 500 synthetic patients each, at ε = 1. It passes policies/medical.yaml.
name: medical
data:
  synthetic: vitals
  records_per_site: 500
  validation: 0.4         # at this ε, recall by class needs many units to stand out of its noise
  partition: {sites: 20}
model:
  name: sentence-transformers/all-MiniLM-L6-v2
  pool_layers: [0, 1]
  rank: 0
training:
  rounds: 10
privacy:
  epsilon: 1
  delta: 1e-5
