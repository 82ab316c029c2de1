# 3.4M parameters on 14M tokens of novels, with a trained BPE. Requires --data.path. About two hours on one core.
model:
  ffn: gated
  layers: 6
  width: 192
  heads: 3
  context: 256
data:
  tokenizer: bpe
  vocab_size: 4096
train:
  steps: 3500
  batch_size: 16
  accumulation: 4
  eval_every: 1000
  checkpoint_every: 250
