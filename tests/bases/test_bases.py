"""Each basis against SciPy or its closed form."""

import numpy as np
import pytest
import torch
from helpers import WAVELET_FORMULAS
from scipy import special, stats

import kanzoo
from kanzoo.bases import create_basis

X = np.linspace(-4, 4, 161)[:, None] + 1e-3
TANH_X = np.tanh(X)
DEGREES = np.arange(8)
HAAR_VALUES = np.array([[1, 1, 2**0.5, 0], [1, 1, -(2**0.5), 0], [1, -1, 0, 2**0.5], [1, -1, 0, -(2**0.5)]])


def evaluate_gram_polynomials(point_count):
    """Orthogonalize the monomials over the points with a QR decomposition."""
    _, upper = np.linalg.qr(np.linspace(-1, 1, point_count)[:, None] ** DEGREES / point_count**0.5)
    return TANH_X**DEGREES @ np.linalg.inv(upper * np.sign(np.diag(upper))[:, None])


def evaluate_wavelet_dictionary(name):
    wavelet = WAVELET_FORMULAS[name]
    v = X / 2.5
    return np.hstack([np.exp(-(v**2) / 2), wavelet(v), 2**0.5 * wavelet(2 * v + 1), 2**0.5 * wavelet(2 * v - 1)])


REFERENCES = [
    ("chebyshev", {"degree": 7}, special.eval_chebyt(DEGREES, TANH_X)),
    ("chebyshev2", {"degree": 7}, special.eval_chebyu(DEGREES, TANH_X)),
    ("legendre", {"degree": 7}, special.eval_legendre(DEGREES, TANH_X)),
    ("monomial", {"degree": 7}, TANH_X**DEGREES),
    ("hermite", {"degree": 7}, special.eval_hermitenorm(DEGREES, TANH_X) / np.sqrt(special.factorial(DEGREES))),
    *(
        ("jacobi", {"degree": 7, "alpha": a, "beta": b}, special.eval_jacobi(DEGREES, a, b, TANH_X))
        for a, b in [(1, 1), (0, 0), (-0.5, -0.5), (2.5, -0.3)]
    ),
    ("gram", {"degree": 7, "points": 12}, evaluate_gram_polynomials(12)),
    ("bernstein", {"degree": 7}, stats.binom.pmf(DEGREES, 7, (1 + TANH_X) / 2)),
    ("bernstein", {"degree": 1}, np.hstack([1 - TANH_X, 1 + TANH_X]) / 2),
    ("fourier", {"grid_size": 9}, np.hstack([f(k * X) for k in range(1, 10) for f in (np.cos, np.sin)])),
    ("fourier", {"grid_size": 1, "grid_range": (0, 4)}, np.hstack([f(np.pi * (X - 2) / 2) for f in (np.cos, np.sin)])),
    (
        "cosine",
        {"grid_size": 8, "grid_range": (0, 1)},
        np.where(DEGREES, 2**0.5, 1) * np.cos(DEGREES * np.pi * X.clip(0, 1)),
    ),
    *(
        ("wavelet", {"wavelet": name, "levels": 2}, evaluate_wavelet_dictionary(name))
        for name in ("mexican_hat", "morlet", "dog")
    ),
    ("wavelet", {"wavelet": "haar", "levels": 2}, HAAR_VALUES[np.digitize(X[:, 0], [-1.25, 0, 1.25])]),
    ("rbf", {"grid_size": 6, "grid_range": (-2, 1)}, np.exp(-(((X - np.linspace(-2, 1, 6)) / 0.6) ** 2))),
]


@pytest.mark.parametrize(("name", "options", "expected"), REFERENCES, ids=[case[0] for case in REFERENCES])
def test_basis_functions_match_reference(name, options, expected):
    functions = create_basis(name, **options).functions(torch.tensor(X))
    np.testing.assert_allclose(torch.cat(functions, dim=1), expected, atol=1e-11)


def test_references_cover_all_bases():
    assert {case[0] for case in REFERENCES} | {"bspline", "uneven_bspline"} == set(kanzoo.list_bases())
