"""The behavior that every layer class must have with every basis."""

import copy
import pickle

import pytest
import torch
from helpers import DEVICES, compute_relative_error, measure_saved_tensors, perturb_parameters
from torch import nn
from torch.func import functional_call

import kanzoo
from kanzoo.bases import BASE_ACTIVATIONS
from kanzoo.bases.mother_wavelets import WAVELETS


class ConvOnRows(kanzoo.KANConv2d):
    """Treats each row as a 1x1 image."""

    def forward(self, x):
        return super().forward(self.flatten_rows(x, self.in_channels)[..., None, None]).view(x.shape)


LAYER_FACTORIES = {
    "conv": lambda feature_count, **options: ConvOnRows(feature_count, feature_count, 1, **options),
    "linear": lambda feature_count, **options: kanzoo.KANLinear(feature_count, feature_count, **options),
    "activation": lambda feature_count, **options: kanzoo.KANActivation(feature_count, **options),
    "bivariate": lambda feature_count, **options: kanzoo.KANBivariate(feature_count, feature_count, **options),
    "wavkan": lambda feature_count, basis: kanzoo.WavKANLinear(feature_count, feature_count, basis),
}
CASES = [
    (layer_kind, basis) for layer_kind in LAYER_FACTORIES if layer_kind != "wavkan" for basis in kanzoo.list_bases()
]
CASES += [("activation", "rational"), *(("wavkan", wavelet) for wavelet in WAVELETS)]
DENSE_CASES = [case for case in CASES if case[0] != "activation"]
FEATURE_COUNT = 4


@pytest.fixture(params=CASES, ids="-".join)
def create_layer(request):
    layer_kind, basis = request.param
    return lambda feature_count=FEATURE_COUNT: LAYER_FACTORIES[layer_kind](feature_count, basis=basis)


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.gpu] if name == "cuda" else []) for name in DEVICES])
def device(request):
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def layer(create_layer, device):
    return perturb_parameters(create_layer())


def compute_output_and_gradients(function, layer, x):
    x = x.detach().requires_grad_()
    y = function(x)
    grad = torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).view_as(y)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], grad)]


def assert_all_close(actual, expected, tolerance):
    assert max(compute_relative_error(*pair) for pair in zip(actual, expected, strict=True)) < tolerance


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (0,), (2, 0)])
def test_layer_accepts_nn_linear_shapes(layer, shape):
    x = torch.randn(*shape, FEATURE_COUNT, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert y.shape == x.grad.shape == x.shape
    for row, expected in zip(x.reshape(-1, FEATURE_COUNT), y.reshape(-1, FEATURE_COUNT), strict=True):
        torch.testing.assert_close(layer(row), expected)


def test_layer_accepts_non_contiguous_input(layer):
    x = torch.randn(FEATURE_COUNT, 6)[:, ::2].T
    assert_all_close(
        compute_output_and_gradients(layer, layer, x), compute_output_and_gradients(layer, layer, x.contiguous()), 1e-6
    )


def test_layer_output_supports_in_place_operations(layer):
    x = torch.randn(2, 3, FEATURE_COUNT)
    expected = compute_output_and_gradients(lambda x: layer(x).relu(), layer, x)
    assert_all_close(compute_output_and_gradients(lambda x: layer(x).relu_(), layer, x), expected, 1e-6)


@pytest.mark.parametrize("feature_count", [1, 2 * FEATURE_COUNT])
def test_layer_shape_error_names_expected_and_actual_size(layer, feature_count):
    with pytest.raises(kanzoo.KanzooError, match=rf"takes {FEATURE_COUNT} features.*\(6, {feature_count}\)"):
        layer(torch.randn(6, feature_count))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.bfloat16, 3.5), (torch.float32, 20), (torch.float16, 300), (torch.float32, 1e4), (torch.bfloat16, 1e4)],
)
def test_layer_stays_finite_on_large_input(create_layer, device, dtype, value):
    layer = perturb_parameters(create_layer(), 0.01)
    x = torch.tensor([[value], [-value]], dtype=dtype).expand(-1, FEATURE_COUNT)
    results = compute_output_and_gradients(layer.to(dtype), layer, x)
    assert results[0].dtype == dtype
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("value", [7.0, torch.nan, torch.inf])
@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_layer_treats_rows_independently(layer, value, backend):
    kanzoo.set_backend(backend)
    x = torch.randn(5, FEATURE_COUNT)
    before = compute_output_and_gradients(layer, layer, x)
    x[-1] = value
    after = compute_output_and_gradients(layer, layer, x)
    assert torch.equal(before[0][:-1], after[0][:-1]) and torch.equal(before[1][:-1], after[1][:-1])
    assert after[0][-1].isnan().all() or value is not torch.nan


def test_layer_learns_with_single_feature(create_layer):
    layer, x = create_layer(1), torch.linspace(-2, 2, 64)[:, None]
    target = perturb_parameters(copy.deepcopy(layer), 0.2)(x).detach()
    first_loss = (layer(x) - target).square().mean()
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.02)
    for _ in range(60):
        optimizer.zero_grad()
        loss = (layer(x) - target).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 0.1 * first_loss


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_layer_stays_finite_on_constant_input(layer, value):
    assert all(
        result.isfinite().all()
        for result in compute_output_and_gradients(layer, layer, torch.full((8, FEATURE_COUNT), value))
    )


@pytest.mark.parametrize(("layer_kind", "basis"), DENSE_CASES)
def test_initialization_preserves_variance_through_twelve_layers(layer_kind, basis):
    stack = nn.Sequential(*(LAYER_FACTORIES[layer_kind](32, basis=basis) for _ in range(12)))
    assert 0.2 < stack(torch.randn(256, 32)).std(0).mean() < 5


@pytest.mark.parametrize(("layer_kind", "basis"), DENSE_CASES)
def test_initialization_gives_zero_mean_and_unit_variance(layer_kind, basis):
    y = LAYER_FACTORIES[layer_kind](64, basis=basis)(torch.randn(2048, 64))
    assert y.mean(0).abs().max() < 0.15 and 0.9 < y.var(0).mean() < 1.1


@pytest.mark.parametrize("basis", kanzoo.list_bases())
def test_default_grid_covers_normal_input(basis):
    assert kanzoo.KANLinear(FEATURE_COUNT, 1, basis=basis).off_grid_share(torch.randn(4096, FEATURE_COUNT)) < 0.05


def test_constructor_does_not_solve_reseed_or_write_files(create_layer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for solver in ("lstsq", "solve", "pinv", "inv"):
        monkeypatch.delattr(torch.linalg, solver)
    torch.manual_seed(123)
    create_layer()
    assert torch.initial_seed() == 123 and not list(tmp_path.iterdir())


def test_layer_runs_on_meta_device(create_layer):
    with torch.device("meta"):
        layer = create_layer()
        assert layer(torch.empty(3, FEATURE_COUNT)).shape == (3, FEATURE_COUNT)
    layer.to_empty(device="cpu").reset_parameters()
    assert layer(torch.randn(3, FEATURE_COUNT)).isfinite().all()


def test_layer_copies_match_after_forward_pass(layer, create_layer):
    x = torch.randn(3, FEATURE_COUNT, requires_grad=True)
    y = layer(x)
    reloaded = create_layer()
    reloaded.load_state_dict(layer.state_dict())
    for layer_copy in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), reloaded):
        assert torch.equal(layer_copy(x), y)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
def test_layer_in_lower_precision_matches_float64(layer, dtype, tolerance):
    layer, x = layer.to(dtype), torch.randn(64, FEATURE_COUNT).to(dtype)
    reference = copy.deepcopy(layer).double()
    assert_all_close(
        compute_output_and_gradients(layer, layer, x),
        compute_output_and_gradients(reference, reference, x.double()),
        tolerance,
    )


def test_layer_under_autocast_matches_float32(layer, device):
    x = torch.randn(64, FEATURE_COUNT)
    actual = compute_output_and_gradients(torch.autocast(device, torch.bfloat16)(layer.forward), layer, x)
    assert_all_close(actual, compute_output_and_gradients(layer, layer, x), 2e-2)


def test_layer_passes_gradcheck_and_gradgradcheck(layer):
    names, parameters = zip(*layer.double().named_parameters(), strict=True)

    def call_layer(x, *parameters):
        return functional_call(layer, dict(zip(names, parameters, strict=True)), x)

    inputs = (2 * torch.randn(3, FEATURE_COUNT, dtype=torch.float64)).requires_grad_(), *parameters
    assert torch.autograd.gradcheck(call_layer, inputs, check_batched_grad=True, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call_layer, inputs, fast_mode=True)


def test_layer_called_twice_has_same_gradients_with_create_graph(layer):
    loss = layer.double()(layer(torch.randn(3, FEATURE_COUNT, dtype=torch.float64))).square().sum()
    parameters = list(layer.parameters())
    differentiable = torch.autograd.grad(loss, parameters, create_graph=True)
    assert_all_close(differentiable, torch.autograd.grad(loss, parameters), 1e-12)


def test_layer_supports_torch_func_transforms(layer):
    layer, x = layer.double(), torch.randn(3, FEATURE_COUNT, dtype=torch.float64)
    torch.testing.assert_close(torch.vmap(layer)(x), layer(x))
    torch.testing.assert_close(torch.func.jacrev(layer)(x), torch.autograd.functional.jacobian(layer, x))

    def compute_loss(x):
        return layer(x).square().sum()

    torch.testing.assert_close(
        torch.func.hessian(compute_loss)(x[0]), torch.autograd.functional.hessian(compute_loss, x[0])
    )


@pytest.mark.slow
def test_layer_compiles_to_full_graph_and_saves_only_input(layer):
    torch.compiler.reset()
    compiled, x = torch.compile(layer, fullgraph=True, backend="aot_eager"), 3 * torch.randn(256, FEATURE_COUNT)
    assert_all_close(
        compute_output_and_gradients(compiled, layer, x), compute_output_and_gradients(layer, layer, x), 1e-5
    )
    assert measure_saved_tensors(compiled, x.requires_grad_(), apart_from=layer.state_dict().values()) <= 2 * x.nbytes


def test_layer_exports_with_dynamic_batch_size(layer):
    program = torch.export.export(
        layer, (torch.randn(3, FEATURE_COUNT),), dynamic_shapes=[{0: torch.export.Dim("rows")}]
    )
    x = torch.randn(7, FEATURE_COUNT)
    torch.testing.assert_close(program.module()(x), layer(x))


@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_layer_saves_at_most_twice_input_size_for_backward(layer, backend):
    kanzoo.set_backend(backend)
    x = torch.randn(256, FEATURE_COUNT, requires_grad=True)
    assert measure_saved_tensors(layer, x, apart_from=layer.state_dict().values()) <= 2 * x.nbytes


@pytest.mark.parametrize("base", BASE_ACTIVATIONS)
def test_base_activation_gradients_match_reference(base):
    for layer in (
        kanzoo.KANLinear(FEATURE_COUNT, FEATURE_COUNT, base=base),
        kanzoo.KANActivation(FEATURE_COUNT, init=base),
    ):
        layer, x = perturb_parameters(layer).double(), 4 * torch.randn(50, FEATURE_COUNT, dtype=torch.float64)
        expected = compute_output_and_gradients(torch.vmap(layer), layer, x)
        assert_all_close(compute_output_and_gradients(layer, layer, x), expected, 1e-12)


@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_layer_results_are_independent_of_slice_size(layer, monkeypatch, backend):
    layer, x = layer.double(), 3 * torch.randn(101, FEATURE_COUNT, dtype=torch.float64)
    expected = compute_output_and_gradients(layer, layer, x)
    kanzoo.set_backend(backend)
    for limit in ("CPU_SLICE_NUMEL", "GPU_SLICE_NUMEL"):
        monkeypatch.setattr(f"kanzoo.ops.operation.{limit}", 500)
    assert_all_close(compute_output_and_gradients(layer, layer, x), expected, 1e-12)


def test_layer_has_gradients_for_all_parameters(create_layer):
    layer = create_layer()
    layer(torch.randn(16, FEATURE_COUNT)).square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in layer.parameters())


def test_layer_trains_after_inference_mode(layer):
    x = torch.randn(3, FEATURE_COUNT)
    with torch.inference_mode():
        expected = layer(x)
    torch.testing.assert_close(compute_output_and_gradients(layer, layer, x)[0], expected)
