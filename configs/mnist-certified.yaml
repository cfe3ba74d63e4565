# lipreg fit --config configs/mnist-certified.yaml
# The `mnist-1min` row of `python -m benchmarks.certified`. Radii are in the units of the model's input, where pixels run
# from -1 to 1, so 3.16 is the literature's 1.58 for pixels from 0 to 1.
certify: 3.16
data:
  source: mnist
  val_split: 0.1 # of the training images, so that the test set stays whole
  batch_size: 1024
model:
  class_path: MLP
  init_args:
    hidden: [256, 256, 256]
    activation: groupsort
    center: true
    radius: 4.4
    temperature: 0.5
    optimizer: muon
    lr: 0.03
    schedule: cosine
trainer:
  max_epochs: 8
  callbacks:
    - class_path: lipreg.LipschitzProjection
      init_args: {bound: 1.0, p: 2, method: orthogonal, layers: [network.1, network.3, network.5]}
