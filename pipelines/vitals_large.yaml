# The vitals cohort at a size where an ε of 1 or less still leaves something to learn from.
# search_spaces/vitals.yaml searches this pipeline.
name: vitals_large
data:
  synthetic: vitals
  records_per_site: 1000  # 800 to train on, 200 to validate
  partition: {sites: 3}
model:
  name: sentence-transformers/all-MiniLM-L6-v2
  pool_layers: [0, 1]     # the earliest layers keep numbers apart best; LoRA sits in layer 0
  rank: 4
training:
  rounds: 6
  batch_size: 128
privacy:
  epsilon: 1
  delta: 1e-5
