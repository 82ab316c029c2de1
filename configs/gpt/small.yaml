# Six blocks with a tokenizer trained on the text: 14M parameters and 15M tokens. Requires --data.path and a GPU.
model:
  layers: 6
  width: 384
  heads: 6
  context: 256
data:
  tokenizer: bpe
train:
  steps: 900
  batch_size: 64
  learning_rate: 3.0e-3
