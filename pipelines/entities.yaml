# Three sites learn to find names, dates, diseases and drugs in invented notes.
name: entities
task: entities
data:
  synthetic: vitals       # brings its notes and their spans, and 200 public ones to test on
  records_per_site: 200
  partition: {sites: 3}
model:
  name: sentence-transformers/all-MiniLM-L6-v2   # small, to suit two cores
privacy: {epsilon: 3, delta: 1e-5}
