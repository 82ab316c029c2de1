import pytest
import sympy
import torch
from helpers import compute_relative_error, perturb_parameters

import kanzoo
from kanzoo import science
from kanzoo.layers.stack import LayerSpec
from kanzoo.layers.symbolic import NAMED_FUNCTIONS


@pytest.mark.parametrize("name", NAMED_FUNCTIONS)
def test_formula_matches_model_output(name):
    specs = [LayerSpec(2, 1, [2], symbolic=[[0, 0, name], [1, 0, "x"], [2, 1, "sin"]], node_affine=True, masked=True)]
    model = kanzoo.KAN(kanzoo.KANConfig.from_specs(specs)).double()
    x = torch.rand(20, 2, dtype=torch.float64) * 2 - 1
    model.layers[0].edges.mask[:] = False
    model.layers[0].symbolic.affine.detach()[:] = torch.tensor([[-0.3, 0.5, 1.7, 0.2], [1, 2, 3, 4], [-2, 4, 1, 1]])
    perturb_parameters(model.layers[0].node_affine)
    evaluate_formula = sympy.lambdify(sympy.symbols("x1 x2"), science.formula(model, digits=12), "math")
    formula_output = torch.tensor([evaluate_formula(*row) for row in x.tolist()], dtype=torch.float64)
    assert compute_relative_error(formula_output, model(x)) < 1e-9


def test_latex_escapes_special_characters_in_names():
    assert science.latex(sympy.Symbol("price ($)") * sympy.Symbol("a_b%")) == r"\text{a\_b\%} \text{price (\$)}"
