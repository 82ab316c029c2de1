import pytest
import torch
from helpers import compute_relative_error

from kanzoo.layers.symbolic import NAMED_FUNCTIONS
from kanzoo.science.symbolic_regression.symbolic_fit import FUNCTION_COMPLEXITIES, fit_named_functions


@pytest.mark.parametrize("name", list(FUNCTION_COMPLEXITIES)[1:])
def test_fit_named_functions_recovers_each_function(name):
    function = NAMED_FUNCTIONS[name]
    x = torch.rand(300, 1, dtype=torch.float64) * 2 - 1
    scale, shift = {"tan": (1, 0.2), "arcsin": (0.8, 0.1)}.get(name, (1.7, 0.3))
    if name.startswith(("log", "sqrt", "1/")):
        # Keep the argument positive.
        shift += 1.8
    y = -1.3 * function(scale * x + shift) + 4
    best_suggestion = fit_named_functions(x, y)[0][0]
    a, b, c, d = best_suggestion.affine
    assert best_suggestion.name == name
    assert compute_relative_error(c * function(a * x + b) + d, y) < 1e-5
