# lipreg fit --config configs/digits-projection.yaml
# An MLP on noisy digits, with each layer's l-infinity norm at most 8. It needs no download.
data:
  source: digits
  noise: 3.0
model:
  class_path: MLP
  init_args:
    hidden: [256, 256]
trainer:
  max_epochs: 30
  callbacks:
    - class_path: lipreg.LipschitzProjection
      init_args: {bound: 8.0, p: inf}
    - class_path: lipreg.ComplexityMonitor
