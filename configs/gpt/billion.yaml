# 1.0B parameters on 21B streamed tokens of FineWeb-Edu, for FSDP2 on 16 GPUs, with micro-batches of 8 sequences.
model:
  layers: 18
  width: 2048
  heads: 16
  context: 2048
data:
  path: HuggingFaceFW/fineweb-edu
  subset: sample-100BT
  stream: true
  tokenizer: gpt2
train:
  steps: 20000
  batch_size: 512
  accumulation: 4
  learning_rate: 8.0e-4
  recompute: true
  eval_every: 500
  checkpoint_every: 500
