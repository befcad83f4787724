epsilon: 3
delta: 1e-5
total_epsilon: 8
require_budget: true
min_sites: 2
