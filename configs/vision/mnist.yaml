# MNIST with dense spline units, under 350k parameters.
model:
  widths: [16, 24, 48, 64]
data:
  path: mnist
augment:
  shift: 2
  rotate: 10
  zoom: 0.1
train:
  steps: 5000
  batch_size: 128
  learning_rate: 1.0e-2
  average: 0.995
  eval_every: 250
