"""Symbolic regression: formulas from samples, and formulas from the edges of a fitted KAN.

`discovery.discover` searches for a formula without training a network. A candidate is a sum of products of powers and
elementary functions (`expression`). The search has these stages:

1. `dictionary` evaluates thousands of small expressions on the samples. Each applies a function (`function_families`)
   to a monomial or a short polynomial (`atoms`). `feature_table` ranks them all against a residual at once.
2. `initial_candidates` builds the first candidates from linear fits: sums and products of dictionary entries
   (`sparse_regression`) and ratios of polynomials (`rational_fit`).
3. `greedy_search` fits each candidate's constants (`constant_fit`), and derives new candidates from the best ones by
   adding or removing a term or a factor (`mutations`).
4. `simplification` removes what the samples do not support from a promising candidate and rounds its constants
   (`exact_constants`). `sympy_export` converts it to SymPy.
5. `validation` accepts it if it predicts held-out rows, has few arbitrary constants, and leaves only noise.

A fitted KAN needs no search. `symbolic_fit` fits named functions to its edge functions, `symbolic_edges` replaces the
edges with them, and `formulas` converts the model to SymPy.
"""
