# For pipelines/quarterly.yaml. However long a model's line, no patient pays more than 4.
epsilon: 4
delta: 1e-5
total_epsilon: 4
require_budget: true
