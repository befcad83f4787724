# Three sites teach a small language model to write a one-line triage note from vital signs.
name: notes
task: generate
data:
  synthetic: vitals       # brings its notes, and 100 public ones to test on
  records_per_site: 400
  validation: 0.1
  partition: {sites: 3}
model:
  name: distilbert/distilgpt2
training:
  rounds: 4
  batch_size: 20
  epochs: 1.8
privacy:
  epsilon: 8
  delta: 1e-4
