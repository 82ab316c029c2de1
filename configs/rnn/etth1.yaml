# ETTh1, 96 input and 96 forecast hours, on the standard split of 12, 4 and 4 months. Requires --data.path ETTh1.csv.
model:
  window: 96
  horizon: 96
  patch: 12
  dropout: 0.1
  loss: mae
data:
  split: [8640, 2880, 2880]
train:
  steps: 600
  learning_rate: 3.0e-3
  average: 0.99
