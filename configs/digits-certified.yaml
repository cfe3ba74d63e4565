# lipreg fit --config configs/digits-certified.yaml
# Orthogonal hidden layers and a free head, trained for a margin. It ends with the certified accuracy at each l2 radius
# of `certify`, in the units of the model's input, where pixels run from -1 to 1. It needs no download.
certify: [0.5, 1.0]
data:
  source: digits
model:
  class_path: MLP
  init_args:
    hidden: [64, 64]
    activation: groupsort
    radius: 1.5
    temperature: 0.25
    lr: 0.01
    schedule: cosine
trainer:
  max_epochs: 30
  callbacks:
    - class_path: lipreg.LipschitzProjection
      init_args: {bound: 1.0, p: 2, method: orthogonal, layers: [network.1, network.3]}
