import math

import pytest
import sympy

from kanzoo.science.symbolic_regression.exact_constants import find_exact_constant


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0.75, sympy.Rational(3, 4)), (-1 / (4 * math.pi), -1 / (4 * sympy.pi)), (1.2345678, None)],
)
def test_find_exact_constant_matches_only_simple_numbers(value, expected):
    assert find_exact_constant(value, 1e-9) == expected
