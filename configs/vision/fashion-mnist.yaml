# Fashion-MNIST with shared spline units, under 35k parameters.
model:
  architecture: vgg
  unit: shared
  widths: [14, 24, 40]
data:
  path: fashion-mnist
  labels: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
augment:
  flip: true
train:
  steps: 4000
  batch_size: 128
  learning_rate: 1.0e-2
  average: 0.995
  eval_every: 250
