"""Registration of bases, and validation of their options."""

import json
from functools import partial

import numpy as np
import pytest
import torch

import kanzoo
from kanzoo.bases import create_basis


@pytest.mark.parametrize("name", kanzoo.list_bases())
def test_get_options_round_trips_through_json(name):
    basis = create_basis(name)
    assert create_basis(name, **json.loads(json.dumps(basis.get_options()))) == basis
    assert len(basis.functions(torch.zeros(2))) == basis.size


def test_create_basis_converts_numpy_options_without_mutating_arguments():
    grid_range = [np.float32(-1), 2]
    basis = create_basis("bspline", grid_size=np.int64(7), grid_range=grid_range)
    assert json.dumps(basis.get_options()) == '{"base": "silu", "grid_range": [-1.0, 2], "grid_size": 7, "degree": 3}'
    assert grid_range == [-1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"basis": "bsplin"}, "Did you mean 'bspline'"),
        ({"gridsize": 3}, "Did you mean 'grid_size'"),
        ({"basis": "chebyshev", "grid_size": 3}, "Unknown chebyshev option 'grid_size'"),
        ({"grid_size": 0}, "grid_size must be a whole number from 1 to 2000, not 0"),
        ({"grid_size": 2.5}, "grid_size must be a whole number"),
        ({"degree": -1}, "degree must be a whole number from 0 to 15"),
        ({"basis": "chebyshev", "degree": 1000}, "degree must be a whole number from 1 to 128"),
        ({"basis": "rbf", "grid_size": 1}, "grid_size must be a whole number of at least 2"),
        ({"grid_range": (1, -1)}, "reversed"),
        ({"basis": "jacobi", "alpha": -1}, "alpha must be a finite number above -1"),
        ({"basis": "gram", "degree": 40}, "points .* at least 41"),
        ({"basis": "wavelet", "wavelet": "har"}, "Did you mean 'haar'"),
        ({"basis": "wavelet", "levels": 30}, "levels must be a whole number from 1 to 10"),
        ({"basis": "fourier", "grid_size": 1500}, "number of fourier functions must be .* to 2048"),
        ({"basis": "wavkan"}, "'wavkan' does not work here.*WavKANLinear"),
        ({"grid_range": 3}, "two numbers"),
        ({"grid_range": (0, float("inf"))}, "finite"),
    ],
)
@pytest.mark.parametrize("create_layer", [partial(kanzoo.KANLinear, 2, 2), partial(kanzoo.KANActivation, 2)])
def test_create_basis_rejects_invalid_options(create_layer, options, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        create_layer(**options)


def test_register_basis_rejects_duplicate_name():
    with pytest.raises(kanzoo.KanzooError, match="'rbf' is already registered"):
        kanzoo.register_basis("rbf")(type("Other", (kanzoo.Basis,), {}))
