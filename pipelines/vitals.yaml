# Three small sites learn to triage vital signs. The cohort is synthetic, but it is treated as
# private, so this run behaves as one on real records would.
name: vitals
data:
  synthetic: vitals       # brings its labels and 600 public test records
  records_per_site: 50    # 40 to train on, 10 to validate
  partition: {sites: 3}
model:
  name: sentence-transformers/all-MiniLM-L6-v2
  pool_layers: [0, 1]     # the earliest layers keep numbers apart best
  rank: 0
training:
  rounds: 5
privacy:
  epsilon: 10
  delta: 1e-3
