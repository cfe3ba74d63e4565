# lipreg fit --config configs/cifar10-certified.yaml
# The `cifar10` row of `python -m benchmarks.certified`. Radii are in the units of the model's input, where pixels run
# from -1 to 1, so 0.2824 is the literature's 36/255 for pixels from 0 to 1.
certify: 0.2824
data:
  source: cifar10
  val_split: 0.1
  batch_size: 256
  augment: flip
model:
  class_path: PatchCNN
  init_args:
    radius: 0.84
    temperature: 0.56
    optimizer: muon
    lr: 0.007
    schedule: cosine
trainer:
  max_epochs: 15
  precision: bf16-mixed # slow on a CPU without bfloat16 instructions: there, pass --trainer.precision 32
  callbacks:
    - class_path: lipreg.LipschitzProjection
      init_args: {bound: 1.0, p: 2, method: orthogonal, layers: network.body.*}
