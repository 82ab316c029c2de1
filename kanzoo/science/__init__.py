"""Fitting, grid refinement, pruning, plotting and symbolic regression, as functions that take a model."""

from kanzoo.science import pde
from kanzoo.science.fitting import fit
from kanzoo.science.penalties import Penalty
from kanzoo.science.plots import plot_edge, plot_network, plot_strongest
from kanzoo.science.pruning import prune
from kanzoo.science.scores import edge_scores, input_scores
from kanzoo.science.symbolic_regression.discovery import NoFormulaError, discover
from kanzoo.science.symbolic_regression.formulas import formula, latex
from kanzoo.science.symbolic_regression.symbolic_edges import fix_all_edges, fix_edge, suggest_functions
from kanzoo.tools.refit import adapt_grid, extend_grid

__all__ = [
    "NoFormulaError",
    "Penalty",
    "adapt_grid",
    "discover",
    "edge_scores",
    "extend_grid",
    "fit",
    "fix_all_edges",
    "fix_edge",
    "formula",
    "input_scores",
    "latex",
    "pde",
    "plot_edge",
    "plot_network",
    "plot_strongest",
    "prune",
    "suggest_functions",
]
