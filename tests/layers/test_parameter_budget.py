import pytest

from kanzoo.layers.parameter_budget import find_nearest_size


@pytest.mark.parametrize(("budget", "expected"), [(0, 1), (30, 3), (34, 3), (35, 3), (36, 4), (1000, 9)])
def test_find_nearest_size_returns_nearest_candidate(budget, expected):
    assert find_nearest_size(range(1, 10), lambda size: 10 * size, budget) == expected


@pytest.mark.parametrize(("budget", "expected"), [(25, 2), (34, 3), (35, 4)])
def test_find_nearest_size_breaks_ties_to_even(budget, expected):
    assert find_nearest_size(range(1, 10), lambda size: 10 * size, budget, ties_to_even=True) == expected
