# One quarter of a programme: continue the champion on the new extracts. docs/programme.md has
# the commands that a scheduler runs.
#
#   fedml-ops run pipelines/quarterly.yaml --data extracts/2027Q2
#
# The first quarter has no champion yet: add `--set model.start_from=null`.
name: quarterly
data:
  sites: {north: north.csv, south: south.csv, east: east.csv}
  text: note
  label: acuity
  labels: [normal, warning, critical]
  group: patient_id
  spent_units: leave_out
model: {start_from: "models:/triage@champion"}
privacy: {epsilon: 2, delta: 1e-5}
