# GPT-2 small's size (124M parameters) on 10B tokens of FineWeb-Edu, 0.5M tokens per step.
# A micro-batch has 512 / (processes x accumulation) sequences: 16 on one GPU. On eight, set accumulation to 4.
model:
  layers: 12
  width: 768
  heads: 12
  context: 1024
data:
  path: HuggingFaceFW/fineweb-edu
  subset: sample-10BT
  stream: true
  tokenizer: gpt2
train:
  steps: 19000
  batch_size: 512
  accumulation: 32
  learning_rate: 1.5e-3
  eval_every: 500
  checkpoint_every: 500
