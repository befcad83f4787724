# Three sites teach a small language model to write a one-line triage note from vital signs.
name: notes
task: generate
data:
  synthetic: vitals       # brings its notes, and 100 public ones to test on
  records_per_site: 400
  partition: {sites: 3}
model:
  name: distilbert/distilgpt2
training:
  rounds: 5
privacy:
  epsilon: 8
  delta: 1e-4
