# An LSTM with a KAN input projection on Tiny Shakespeare as bytes, under 1M parameters. A few minutes on two cores.
model:
  task: language
  cell: lstm
  kan: input
  width: 288
  embedding: 16
data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
train:
  steps: 1000
  learning_rate: 1.0e-2
  eval_every: 500
  checkpoint_every: 500
