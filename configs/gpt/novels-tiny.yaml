# 1.1M parameters on 6M tokens of novels, with a trained BPE. Requires --data.path. About 20 minutes on one core.
model:
  context: 128
data:
  tokenizer: bpe
  vocab_size: 2048
train:
  steps: 2000
  batch_size: 24
  eval_every: 1000
  checkpoint_every: 500
