# GPT-2 medium's size (354M parameters) on 10B streamed tokens of FineWeb-Edu. Micro-batches of 16 on eight GPUs.
model:
  layers: 24
  width: 1024
  heads: 16
  context: 1024
data:
  path: HuggingFaceFW/fineweb-edu
  subset: sample-10BT
  stream: true
  tokenizer: gpt2
train:
  steps: 19000
  batch_size: 512
  accumulation: 4
  learning_rate: 1.0e-3
  eval_every: 500
  checkpoint_every: 500
