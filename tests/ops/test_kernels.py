"""Tests the CPU and CUDA kernels against the float64 reference."""

import functools

import pytest
import torch
from helpers import (
    DEVICES,
    HALF_DTYPES,
    check_against_reference,
    compute_relative_error,
    compute_results,
    measure_saved_tensors,
    perturb_parameters,
)
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import kanzoo
from kanzoo.bases.mother_wavelets import WAVELETS

# `(create_layer, input_shape, input_count)`
LAYER_CASES = {
    "linear": (lambda: kanzoo.KANLinear(4, 3), (9, 4), 1),
    "linear on knots": (lambda: kanzoo.KANLinear(4, 3, basis="uneven_bspline"), (9, 4), 1),
    "conv": (lambda: kanzoo.KANConv1d(4, 4, 3, padding=1, groups=2, basis="chebyshev"), (9, 4, 5), 1),
    "gated activation": (lambda: kanzoo.KANActivation(4), (9, 4), 2),
    "activation on a fine grid": (lambda: kanzoo.KANActivation(4, grid_size=30), (9, 4), 1),
    "rational": (lambda: kanzoo.KANActivation(4, basis="rational"), (9, 4), 1),
    "wavelet": (lambda: kanzoo.WavKANLinear(4, 3), (9, 4), 1),
}
needs_gpu = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")


@pytest.fixture
def check_kernels(target, used_kernels):
    """Return a `check_against_reference` that also asserts that forward and backward ran on the target's kernels."""

    def check_layer(*arguments, **options):
        used_kernels.clear()
        check_against_reference(*arguments, **options)
        assert len(used_kernels) >= 2 and all(name and name.startswith(target) for name in used_kernels), used_kernels

    return check_layer


def randomize_knots(layer):
    if layer.knots is not None:
        layer.set_knots((2 * torch.randn(layer.knots.shape)).sort().values)
    return layer


@pytest.mark.parametrize("basis", kanzoo.list_bases())
def test_kernels_support_every_basis(check_kernels, basis):
    check_kernels(kanzoo.KANLinear(5, 3, basis=basis), (11, 5))
    check_kernels(kanzoo.KANLinear(5, 3, basis=basis), (11, 5), HALF_DTYPES[-1])
    check_kernels(kanzoo.KANActivation(5, basis=basis), (11, 5))


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES])
@pytest.mark.parametrize(
    ("row_count", "column_count", "output_count", "bias"), [(1, 1, 1, True), (131, 35, 17, False), (9, 130, 129, True)]
)
def test_linear_handles_partial_tiles(
    check_kernels, target, monkeypatch, row_count, column_count, output_count, bias, dtype
):
    if target == "cuda":
        monkeypatch.setattr("kanzoo.ops.cuda.fused._PROGRAM_COUNT", 5)
    check_kernels(kanzoo.KANLinear(column_count, output_count, bias, grid_size=5), (row_count, column_count), dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"degree": 0},
        {"degree": 1, "base": "relu"},
        {"degree": 4, "base": None},
        {"base": "gelu_tanh"},
        {"grid_size": 20},
        {"grid_size": 2, "degree": 7, "base": None},
        *({"basis": "uneven_bspline", "degree": degree, "base": "gelu"} for degree in (0, 3)),
        *({"basis": "wavelet", "wavelet": name, "base": "identity"} for name in ("haar", "morlet")),
    ],
    ids=str,
)
def test_linear_supports_basis_options(check_kernels, options):
    check_kernels(randomize_knots(kanzoo.KANLinear(11, 3, **options)), (7, 11))


@pytest.mark.parametrize("basis", ["bspline", "uneven_bspline", "rbf"])
def test_conv_supports_groups_stride_and_dilation(check_kernels, monkeypatch, basis):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    layer = kanzoo.KANConv2d(4, 6, 3, stride=(2, 1), padding=1, dilation=(1, 2), groups=2, basis=basis)
    check_kernels(randomize_knots(layer), (2, 4, 6, 5))


@pytest.mark.parametrize("input_count", [1, 2], ids=["plain", "gated"])
@pytest.mark.parametrize(
    ("options", "shape", "dtype"),
    [
        ({"basis": "rational"}, (131, 6), torch.float32),
        ({}, (3, 130), HALF_DTYPES[-1]),
        ({"basis": "chebyshev"}, (1, 2), torch.float32),
        ({"grid_size": 14}, (21, 70), HALF_DTYPES[-1]),
        ({"basis": "uneven_bspline", "degree": 2}, (9, 10), torch.float32),
    ],
    ids=str,
)
def test_activation_handles_partial_tiles(check_kernels, options, shape, dtype, input_count):
    check_kernels(randomize_knots(kanzoo.KANActivation(shape[1], groups=2, **options)), shape, dtype, input_count)


@pytest.mark.parametrize(
    ("wavelet", "row_count", "column_count", "output_count"),
    [("mexican_hat", 67, 33, 34), *((name, 5, 3, 1) for name in WAVELETS)],
)
def test_wavelet_handles_partial_tiles(
    check_kernels, target, monkeypatch, wavelet, row_count, column_count, output_count
):
    if target == "cuda":
        monkeypatch.setattr("kanzoo.ops.cuda.wavelet._PROGRAM_COUNT", 8)
    check_kernels(kanzoo.WavKANLinear(column_count, output_count, wavelet), (row_count, column_count))


@pytest.mark.parametrize("name", LAYER_CASES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -3e38])
def test_non_finite_input_stays_in_its_row(target, name, value):
    create_layer, shape, input_count = LAYER_CASES[name]
    layer, inputs = perturb_parameters(create_layer()), [torch.randn(shape) for _ in range(input_count)]
    grad, expected = compute_results(layer, inputs)
    inputs[0][0, 0] = value
    _, actual = compute_results(layer, inputs, grad)
    assert all(torch.equal(actual[index][1:], expected[index][1:]) for index in range(1 + input_count))
    assert actual[0][0].isnan().any() or value is not torch.nan


@pytest.mark.parametrize("options", [{}, {"grid_size": 30}, {"basis": "uneven_bspline"}], ids=str)
def test_nan_reaches_the_output_without_a_base_activation(target, options):
    layer, x = kanzoo.KANLinear(3, 2, base=None, **options), torch.randn(130, 3)
    x[1, 0] = torch.nan
    assert layer(x).isnan().any(1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize("name", LAYER_CASES)
def test_backward_accepts_a_gradient_without_storage(target, name):
    """The backward of `sgn` gives a tensor of zeros that has no storage."""
    create_layer, shape, _ = LAYER_CASES[name]
    x = torch.randn(shape, requires_grad=True)
    create_layer()(x).sgn().sum().backward()
    assert not x.grad.any()


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYER_CASES)
def test_compiled_caller_gets_operators_for_any_batch_size(check_kernels, name):
    torch.compiler.reset()
    counters.clear()
    create_layer, shape, input_count = LAYER_CASES[name]
    layer = create_layer()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    graph_counts = []
    for row_count in (9, 6, 7):
        call = functools.partial(checkpoint, compiled, use_reentrant=False)
        check_kernels(layer, (row_count, *shape[1:]), input_count=input_count, call=call)
        graph_counts.append(counters["stats"]["unique_graphs"])
    assert 0 < graph_counts[1] == graph_counts[2]


@pytest.mark.slow
def test_compiled_caller_distinguishes_bases_of_equal_shape(check_kernels):
    torch.compiler.reset()
    for options in ({}, {"grid_range": (-1, 1)}, {"basis": "rbf"}):
        layer = kanzoo.KANLinear(4, 3, **options)
        check_kernels(layer, (9, 4), call=torch.compile(layer, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("basis", ["bspline", "rbf", "rational"])
def test_gated_activation_multiplies_and_saves_only_its_inputs(target, basis):
    layer = perturb_parameters(kanzoo.KANActivation(4, basis=basis))
    x, gate = (torch.randn(99, 4, requires_grad=True) for _ in range(2))
    torch.testing.assert_close(layer(x, gate), layer(x) * gate)
    assert measure_saved_tensors(layer, x, gate, apart_from=[layer.coefficients]) == 2 * x.nbytes


@pytest.mark.parametrize("frozen", ["nothing", "input", "weight"])
@pytest.mark.parametrize(
    ("row_count", "column_count", "output_count", "options"),
    [
        (601, 37, 130, {"grid_size": 130}),
        (1201, 301, 1, {"grid_size": 21, "base": None, "bias": False}),
        (5003, 3, 2, {"grid_size": 70, "basis": "uneven_bspline", "degree": 2}),
    ],
)
def test_sparse_product_never_expands(monkeypatch, row_count, column_count, output_count, options, frozen):
    layer = randomize_knots(perturb_parameters(kanzoo.KANLinear(column_count, output_count, **options)))
    layer.weight.requires_grad_(frozen != "weight")
    x = 2 * torch.randn(column_count, row_count).T
    grad = torch.randn(output_count, row_count).T
    results = []
    monkeypatch.setattr("kanzoo.ops.cpu.splines.SplineExpansion.forward", None)
    for dtype, call in ((torch.float32, layer), (torch.float64, torch.vmap(layer))):
        layer.to(dtype)
        inputs = x.to(dtype).detach().requires_grad_(frozen != "input")
        y, leaves = call(inputs), [tensor for tensor in (inputs, *layer.parameters()) if tensor.requires_grad]
        results.append([y, *torch.autograd.grad(y, leaves, grad.to(dtype))])
    assert max(map(compute_relative_error, *results)) < 2e-5


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("name", LAYER_CASES)
def test_gpu_results_repeat_exactly_on_many_rows(name):
    create_layer, shape, input_count = LAYER_CASES[name]
    layer = create_layer().cuda()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        check_against_reference(layer, (100_003, *shape[1:]), input_count=input_count)
        inputs = [torch.randn(100_003, *shape[1:], device="cuda") for _ in range(input_count)]
        grad, expected = compute_results(layer, inputs)
        assert all(map(torch.equal, compute_results(layer, inputs, grad)[1], expected))


@pytest.mark.slow
@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "create_layer",
    [
        lambda: kanzoo.KANLinear(1024, 64, basis="chebyshev", degree=1),
        lambda: kanzoo.KANLinear(1024, 256, basis="chebyshev", degree=1),
        lambda: kanzoo.KANActivation(1024),
        lambda: kanzoo.KANActivation(1024, grid_size=20),
    ],
    ids=["narrow", "wide", "activation", "fine activation"],
)
def test_gpu_kernels_index_past_two_billion_elements(create_layer):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 25e9:
        pytest.skip("needs 25 GB of GPU memory")
    layer = perturb_parameters(create_layer(), 0.01).cuda().bfloat16()
    x = torch.randn(2**21 + 77, 1024, device="cuda", dtype=torch.bfloat16)
    grad = x.new_zeros(len(x), getattr(layer, "out_features", 1024))
    grad[-100:].normal_()
    y, x_grad, *parameter_grads = compute_results(layer, [x], grad)[1]
    _, expected = compute_results(layer, [x[-100:]], grad[-100:])
    assert max(map(compute_relative_error, [y[-100:], x_grad[-100:], *parameter_grads], expected)) < 1.5e-2
