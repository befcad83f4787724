# Accuracy and response time come first, under a looser guarantee.
#
#   fedml-ops run pipelines/performance.yaml
#   fedml-ops register --experiment performance --policy policies/performance.yaml --name triage-fast
epsilon: 8
delta: 1e-5
min_accuracy: 0.93
min_recall: 0.85          # of every class
form: merged              # one set of weights, with no adapter to apply at each request
max_latency_ms: 50
