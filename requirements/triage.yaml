# What three wards fear, and what their machines can hold.
#
#   fedml-ops plan requirements/triage.yaml --output triage.yaml
#   fedml-ops run triage.yaml
name: triage
records: {ward: 600, step-down: 400, icu: 150}

max_tpr: 0.05             # an attacker finds at most 5% of the patients who took part,
at_fpr: 0.01              # while wrongly accusing 1% of those who did not
per_site:
  icu: {epsilon: 2}       # this site's own policy is stricter still

memory_mb: 2000           # at each site
rounds: 20
target_accuracy: 0.9

# With no `data` section, the pipeline runs on a synthetic stand-in of these sizes.
model:
  name: sentence-transformers/all-MiniLM-L6-v2
  pool_layers: [0, 1]
