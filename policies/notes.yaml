# For the model of pipelines/notes.yaml.
#
#   fedml-ops register --experiment notes --policy policies/notes.yaml --name notes
epsilon: 8
delta: 1e-4
honest_sites: 3     # the run's ε holds if all three sites add their share of the noise
min_accuracy: 0.8   # of the notes' tokens
max_loss: 1.5       # nats a token
