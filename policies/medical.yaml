# Patient data: a strong guarantee, many sites, and no site or class left behind.
#
#   fedml-ops run pipelines/medical.yaml
#   fedml-ops register --experiment medical --policy policies/medical.yaml --name triage
epsilon: 1                # the model itself
delta: 1e-5
total_epsilon: 2          # every run on the data, losing trials included
min_sites: 20
min_units_per_site: 500
min_accuracy: 0.9         # each score's whole 95% interval must clear its limit
min_recall: {critical: 0.75}
min_site_accuracy: 0.75

# For real records, also:
# unit: group:patient_id  # protect a patient, not a row
# require_budget: true    # `fedml-ops budget set` came before the first run
# site_keys:              # from `fedml-ops keys SITE`, run at each site
#   ward: ...
