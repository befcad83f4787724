# Trials on stand-in data cost nothing, so the whole budget goes to one private run of the winner.
#
#   fedml-ops search search_spaces/vitals_stand_in.yaml
#
# With real records, stand_in would name public files like them, and say `public: true`.
name: vitals-stand-in
pipeline: ../pipelines/vitals_large.yaml
stand_in: {synthetic: vitals, records_per_site: 1000}
trials: 8
budget: {epsilon: 1, delta: 1e-5}
objectives: [accuracy]
constraints:
  bytes: {max: 500000}
space:
  model.rank: 0
  training.rounds: {low: 2, high: 10}
  training.batch_size: [128, full]
  training.learning_rate: {low: 1, high: 100, log: true}
