# Trains the study's model again: lipreg fit --config model.yaml
# The study's data came from memory: save it, and add --data.source FILE.
seed_everything: 0
data:
  target: kind
  noise: 0.0
  seed: 0
model:
  class_path: MLP
  init_args:
    hidden:
    - 8
    lr: 0.2
trainer:
  devices: 1
  max_epochs: 2
  callbacks: []
