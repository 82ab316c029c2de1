# KAN-GPT-2's design at the demo's size: GPT-2 in which each MLP is one Chebyshev layer.
# It is not matched to a parameter budget.
model:
  backbone: gpt2
  ffn: single
  basis: chebyshev
  basis_options:
    degree: 8
    base: null
