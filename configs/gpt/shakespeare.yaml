# Tiny Shakespeare as bytes, at the size and budget of nanoGPT's CPU run. A few minutes on two cores.
data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
train:
  steps: 2000
  eval_every: 500
  checkpoint_every: 500
