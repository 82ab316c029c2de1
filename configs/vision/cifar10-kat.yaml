# CIFAR-10 with a small Kolmogorov-Arnold Transformer: a ViT with shared rational functions. Requires a GPU.
model:
  architecture: vit
  ffn: shared
  basis: rational
  layers: 6
  width: 192
data:
  path: cifar10
  labels: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
augment:
  flip: true
  shift: 4
  mixup: 0.8
train:
  steps: 18000
  batch_size: 256
  learning_rate: 2.0e-3
  average: 0.999
  eval_every: 1000
  checkpoint_every: 1000
