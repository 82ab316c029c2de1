# KAN-GPT's design at the demo's size: GPT-2 in which the attention projections and the MLP's layers are all KANs.
# It is not matched to a parameter budget.
model:
  backbone: gpt2
  kan_attention: true
  ffn_width: 512
  basis_options:
    grid_size: 3
