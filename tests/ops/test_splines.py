"""Tests B-splines against SciPy, on the reference, the expansion kernels and the sparse product."""

import math

import numpy as np
import pytest
import torch
from helpers import DEVICES, compute_relative_error, evaluate_scipy_splines, perturb_parameters
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import BSpline

import kanzoo
from kanzoo.bases import create_basis


@pytest.fixture(params=["reference", "expansion", "sparse product"], scope="module", autouse=True)
def spline_path(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "reference":
            patch.setattr("kanzoo.ops.backend.resolve_kernels", lambda request: None)
        min_ratio = 0 if request.param == "sparse product" else math.inf
        for name in ("MIN_SPARSE_RATIO", "MIN_NARROW_SPARSE_RATIO", "MIN_SPARSE_ROWS"):
            patch.setattr(f"kanzoo.ops.cpu.splines.{name}", min_ratio)
        yield


def create_uniform_knots(grid_size, degree, low, high):
    return low + (high - low) / grid_size * np.arange(-degree, grid_size + degree + 1)


@pytest.mark.slow
@given(degree=st.integers(0, 15), grid_size=st.integers(1, 40), low=st.floats(-5, 5), range_width=st.floats(0.1, 10))
def test_spline_values_and_derivatives_match_scipy(degree, grid_size, low, range_width):
    options = {"degree": degree, "grid_size": grid_size, "grid_range": (low, low + range_width), "base": None}
    knots = create_uniform_knots(grid_size, degree, low, low + range_width)
    points = np.random.default_rng(0).uniform(knots[0] - range_width, knots[-1] + range_width, 200)
    expected = evaluate_scipy_splines(knots, degree, points)
    x = torch.tensor(points, requires_grad=True)
    features = torch.stack(create_basis("bspline", **options).functions(x), dim=-1)
    np.testing.assert_allclose(features.detach(), expected, atol=1e-10)

    layer = kanzoo.KANLinear(1, 1, bias=False, dtype=torch.float64, **options)
    weights = layer.weight.detach().numpy()[0] / layer.weight.abs().max().item()
    y = layer(x[:, None])[:, 0] / layer.weight.abs().max().item()
    np.testing.assert_allclose(y.detach(), expected @ weights, atol=1e-10)
    derivatives = evaluate_scipy_splines(knots, degree, points, 1) @ weights if degree else 0
    np.testing.assert_allclose(torch.autograd.grad(y.sum(), x)[0], derivatives, atol=1e-8)


@pytest.mark.parametrize("degree", [3, 4, 5])
@pytest.mark.parametrize("basis", ["bspline", "uneven_bspline"])
def test_spline_derivatives_match_scipy_at_the_knots(degree, basis):
    layer = kanzoo.KANLinear(1, 1, False, basis=basis, degree=degree, grid_range=(-2, 2), base=None).double()
    x = torch.arange(-2, 2.1, 0.5, dtype=torch.float64, requires_grad=True)
    (derivative,) = torch.autograd.grad(layer(x[:, None]).sum(), x, create_graph=True)
    spline = BSpline(create_uniform_knots(4, degree, -2, 2), layer.weight.detach()[0], degree)
    np.testing.assert_allclose(torch.autograd.grad(derivative.sum(), x)[0], spline(x.detach(), 2), atol=1e-10)
    np.testing.assert_allclose(torch.autograd.grad(layer(x[:, None]).sum(), x)[0], spline(x.detach(), 1), atol=1e-10)


def test_layer_is_silu_plus_a_spline_on_each_edge_in_basis_major_order():
    layer = perturb_parameters(kanzoo.KANLinear(3, 2, grid_size=5, grid_range=(-1, 1), dtype=torch.float64))
    x = 2 * torch.randn(50, 3, dtype=torch.float64)
    weight = layer.weight.detach().view(2, 9, 3)
    splines = torch.tensor(evaluate_scipy_splines(create_uniform_knots(5, 3, -1, 1), 3, x.numpy()))
    expected = (x * x.sigmoid()) @ weight[:, 0].T + torch.einsum("rik,oki->ro", splines, weight[:, 1:]) + layer.bias
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("groups", [None, 1, 3])
def test_activation_is_gelu_plus_a_spline_for_each_group(groups, device):
    layer = perturb_parameters(kanzoo.KANActivation(6, groups=groups, dtype=torch.float64))
    x = 3 * torch.randn(50, 6, dtype=torch.float64)
    coefficients = layer.coefficients.detach().repeat_interleave(6 // (groups or 6), dim=1)
    splines = torch.tensor(evaluate_scipy_splines(create_uniform_knots(4, 3, -2.5, 2.5), 3, x.numpy()))
    expected = coefficients[0] * torch.nn.functional.gelu(x) + torch.einsum("rck,kc->rc", splines, coefficients[1:])
    torch.testing.assert_close(layer.to(device)(x.to(device)).cpu(), expected)


@pytest.mark.slow
@given(degree=st.integers(0, 9), grid_size=st.integers(1, 30), gated=st.booleans())
def test_activation_kernels_match_the_reference_gradients(degree, grid_size, gated):
    layer = perturb_parameters(
        kanzoo.KANActivation(4, groups=2, degree=degree, grid_size=grid_size, dtype=torch.float64)
    )
    inputs = [(6 * torch.randn(40, 4, dtype=torch.float64)).requires_grad_() for _ in range(2 if gated else 1)]
    outputs = [function(*inputs) for function in (layer, torch.vmap(layer))]
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y.sin().sum(), [*inputs, layer.coefficients])) for y in outputs)
    )


def test_fine_grid_keeps_its_precision_in_bf16():
    layer = kanzoo.KANLinear(4, 4, bias=False, grid_size=100, base=None).bfloat16()
    x = torch.randn(256, 4).bfloat16()
    splines = torch.tensor(evaluate_scipy_splines(create_uniform_knots(100, 3, -2.5, 2.5), 3, x.double().numpy()))
    assert compute_relative_error(layer(x), splines.mT.flatten(1) @ layer.weight.double().T) < 6e-3


@pytest.mark.parametrize("create_layer", [lambda: kanzoo.KANLinear(4, 3), lambda: kanzoo.KANActivation(4)])
def test_extreme_values_stay_in_their_row_and_off_the_grid(create_layer):
    layer, x = perturb_parameters(create_layer()), torch.randn(5, 4)
    x[0, 0], x[1, 1], x[2, 2] = torch.nan, 1e30, -1e30
    results = []
    for function in (layer, torch.vmap(layer)):
        y = function(x.requires_grad_())
        results.append((y[1:], torch.autograd.grad(y[1:].sum(), x)[0][1:]))
        assert y[0].isnan().any()
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("grid_range", [(0, 1e-45), (-1e300, 1e300)])
def test_range_beyond_float32_reads_no_invalid_memory(grid_range):
    """The position on the grid is NaN here, although the input is not."""
    layer = kanzoo.KANActivation(8, grid_size=9, grid_range=grid_range)
    assert layer(torch.zeros(3, 8)).isnan().all()


def test_off_grid_share_is_the_fraction_outside_the_range():
    layer = kanzoo.KANLinear(2, 1, grid_range=(-1, 1))
    assert layer.off_grid_share(torch.tensor([[0.0, 1.0], [-1.0, 1.5]])) == 0.25


@pytest.mark.slow
@given(
    degree=st.integers(0, 6), grid_size=st.integers(1, 12), seed=st.integers(0, 999), has_repeated_knot=st.booleans()
)
def test_uneven_knots_match_scipy(degree, grid_size, seed, has_repeated_knot):
    generator = np.random.default_rng(seed)
    knots = np.sort(generator.normal(size=(3, grid_size + 2 * degree + 1)))
    if has_repeated_knot and degree:
        knots[:, degree + 1] = knots[:, degree]
    options = {"basis": "uneven_bspline", "degree": degree, "grid_size": grid_size, "base": None}
    layer = kanzoo.KANLinear(3, 1, bias=False, dtype=torch.float64, **options)
    layer.set_knots(knots)
    weight = layer.weight.detach().view(-1, 3).numpy()
    points = 2 * generator.normal(size=(100, 3))
    values, derivatives = (
        np.stack(
            [
                evaluate_scipy_splines(knots[column], degree, points[:, column], order) @ weight[:, column]
                for column in range(3)
            ],
            axis=1,
        )
        for order in (0, 1)
    )
    # `vmap` uses the reference formula, and a plain call uses the window kernels.
    for function in (layer, torch.vmap(layer)):
        x = torch.tensor(points, requires_grad=True)
        y = function(x)
        np.testing.assert_allclose(y.detach()[:, 0], values.sum(1), atol=1e-10)
        np.testing.assert_allclose(torch.autograd.grad(y.sum(), x, materialize_grads=True)[0], derivatives, atol=1e-7)


def test_uneven_knots_start_uniform_and_apply_per_group():
    uniform, nonuniform = (kanzoo.KANActivation(6, groups=2, basis=name) for name in ("bspline", "uneven_bspline"))
    nonuniform.load_state_dict(perturb_parameters(uniform).state_dict(), strict=False)
    x = 3 * torch.randn(50, 6)
    nonuniform.set_knots(nonuniform.knots + torch.tensor([[0.0], [100.0]]))
    torch.testing.assert_close(nonuniform(x)[:, :3], uniform(x)[:, :3])
    torch.testing.assert_close(nonuniform(x)[:, 3:], uniform.coefficients[0, 1] * torch.nn.functional.gelu(x[:, 3:]))


def test_uneven_knots_keep_their_precision_in_bf16_and_after_reloading(tmp_path):
    model = kanzoo.KAN([2, 2], basis="uneven_bspline", grid_size=100)
    knots = torch.randn(2, 107).sort().values
    model.layers[0].edges.set_knots(knots)
    model.bfloat16().save_pretrained(tmp_path)
    for variant in (model, kanzoo.from_pretrained(tmp_path), kanzoo.from_pretrained(tmp_path, dtype=torch.float16)):
        assert variant.dtype.itemsize == 2 and torch.equal(variant.layers[0].edges.knots, knots)


@pytest.mark.parametrize(
    ("knots", "message"), [([0, 1, 2], "shape"), (list(range(11, 0, -1)), "rising"), ([torch.nan] * 11, "finite")]
)
def test_set_knots_rejects_invalid_knots(knots, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        kanzoo.KANLinear(2, 2, basis="uneven_bspline").set_knots(knots)
