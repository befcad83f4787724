# Does training leak more than it claims? A low ε is the easiest to refute.
#
#   fedml-ops audit pipelines/audit.yaml
name: vitals
data:
  synthetic: vitals       # an audit runs on synthetic or public data only
  records_per_site: 100
model:
  name: sentence-transformers/all-MiniLM-L6-v2
  pool_layers: [0, 1]
  rank: 0
training:
  rounds: 10
  local_steps: 1
privacy:
  epsilon: 1
