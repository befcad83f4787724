# Three sites teach a small language model to write a one-line triage note from vital signs.
name: notes
task: generate
data:
  synthetic: vitals       # brings its notes, and 100 public ones to test on
  records_per_site: 1000
  validation: 0.04
  partition: {sites: 3}
model:
  name: distilbert/distilgpt2
training:
  rounds: 8
  batch_size: 16
  epochs: 0.8
  learning_rate: 0.01     # much higher, and the model may call nearly every patient normal
privacy:
  epsilon: 8
  delta: 1e-4
