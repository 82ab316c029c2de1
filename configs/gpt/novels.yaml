# 5.2M parameters for four epochs on 59 MB of novels, the largest size to bundle. Requires --data.path and a GPU.
model:
  layers: 5
  width: 256
  heads: 4
  context: 256
  dropout: 0.05
data:
  tokenizer: bpe
  vocab_size: 4096
train:
  steps: 4000
  batch_size: 64
  learning_rate: 3.0e-3
  eval_every: 500
  checkpoint_every: 500
