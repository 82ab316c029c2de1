# ImageNet-1k at 224 pixels for 90 epochs, with a ResNet of shared spline units. Requires several GPUs.
# The dataset is gated: accept its terms on the Hub and log in, or set --data.path to an image directory.
model:
  architecture: resnet
  unit: shared
  widths: [64, 128, 256, 512]
  depths: 2
  stem_stride: 4
data:
  path: ILSVRC/imagenet-1k
  size: 224
  workers: 12
augment:
  flip: true
  crop: 0.08
  mixup: 0.2
train:
  steps: 112500
  batch_size: 1024
  learning_rate: 2.0e-3
  weight_decay: 0.05
  average: 0.9995
  eval_every: 2500
  checkpoint_every: 2500
