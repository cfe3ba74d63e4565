# lipreg fit --config configs/cifar10-vgg19.yaml
# Gouk et al.'s VGG19 with a bound for each kind of layer. It downloads CIFAR-10.
data:
  source: cifar10
  batch_size: 100
model:
  class_path: VGG19
trainer:
  max_epochs: 140
  callbacks:
    - class_path: lipreg.LipschitzProjection
      init_args:
        bound: {"Conv*": 48.0, Linear: 16.0}
        p: inf
    - class_path: lipreg.ComplexityMonitor
