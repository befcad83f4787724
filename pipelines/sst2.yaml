# All 67,349 records of SST-2 at four sites, with the default encoder. See docs/baselines.md.
#
#   fedml-ops run pipelines/sst2.yaml --data FOLDER
name: sst2
data:
  files: [sst2/train.csv]
  public_test: sst2/dev.csv
  text: sentence
  label: label
  labels: [negative, positive]
  validation: 0.05
  partition: {kind: iid, sites: 4}
privacy: {epsilon: 3, delta: 1e-5}
