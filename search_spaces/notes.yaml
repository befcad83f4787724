# What do rank, rounds and batch size buy a generative model? All trials stay within ε = 16.
#
#   fedml-ops search search_spaces/notes.yaml
#
# A trial takes as long as the pipeline's own run. Raise `trials` and run it again to go on.
# With 50 validation records a site, the loss has an interval about 0.5 wide. To tell close trials
# apart, raise `data.validation` in the pipeline, which makes each round slower.
name: notes-search
pipeline: ../pipelines/notes.yaml
trials: 8
budget: {epsilon: 16, delta: 1e-4, scope: total, honest_sites: 3}
objectives: [loss, epsilon, bytes]
space:
  privacy.epsilon: {low: 1, high: 6, log: true}
  model.rank: [2, 4, 8, 16, 32]
  training.rounds: {low: 2, high: 8}
  training.batch_size: [10, 20, 40]
