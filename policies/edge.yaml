# A small device on a thin link: int8, a few megabytes, and little traffic in training.
# The int8 form needs the onnx extra.
#
#   fedml-ops run pipelines/edge.yaml
#   fedml-ops register --experiment edge --policy policies/edge.yaml --name triage-edge
epsilon: 3
delta: 1e-5
min_accuracy: 0.85        # less whatever int8 loses on the run's public test records
form: int8
max_size_mb: 20           # all that is needed to predict
max_latency_ms: 20        # for one text, on the machine that registers
max_traffic_mb: 0.5       # sent and received by the busiest site
