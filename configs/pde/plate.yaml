# A quarter of an elastic plate with a circular hole, in the energy form.
model:
  widths: [5]
  basis_options: {degree: 3, grid_size: 5}
data:
  problem: plate
train:
  optimizer: lbfgs
  steps: 30
  batch_size: 4096
  eval_every: 10
