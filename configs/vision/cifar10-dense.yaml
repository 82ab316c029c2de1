# CIFAR-10 with a ResNet-9 architecture of dense spline units, under 2.5M parameters. Requires a GPU.
model:
  architecture: resnet
  widths: [24, 48, 88, 88]
  depths: [0, 1, 0, 1]
data:
  path: cifar10
  labels: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
augment:
  flip: true
  shift: 4
  mixup: 0.2
train:
  steps: 9000
  batch_size: 256
  learning_rate: 3.0e-3
  average: 0.995
  eval_every: 500
  checkpoint_every: 1000
