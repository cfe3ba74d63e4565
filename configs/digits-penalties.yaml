# lipreg fit --config configs/digits-penalties.yaml
# Sharma et al.'s shallow network on noisy digits, with two penalties and spectral normalization. It needs no download.
data:
  source: digits
  noise: 2.0
model:
  class_path: ShallowConvNet
  init_args:
    darc1_weight: 0.001
    jacobian_weight: 0.01
trainer:
  max_epochs: 50
  callbacks:
    - class_path: lipreg.SpectralNormalization
    - class_path: lipreg.ComplexityMonitor
