# CIFAR-10 with a narrow ResNet-9 architecture of shared spline units, small enough for a CPU.
model:
  architecture: resnet
  unit: shared
  widths: [16, 32, 64, 64]
  depths: [0, 1, 0, 1]
data:
  path: cifar10
  labels: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
augment:
  flip: true
  shift: 2
train:
  steps: 2000
  batch_size: 128
  learning_rate: 1.0e-2
  average: 0.995
  eval_every: 500
  checkpoint_every: 500
