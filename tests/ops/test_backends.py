"""Tests the choice between generated kernels and the reference, and the fallback to the reference."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from helpers import DEVICES, check_against_reference, needs_triton, perturb_parameters
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import kanzoo
from kanzoo.bases import registry
from kanzoo.errors import KernelBuildError
from kanzoo.ops import backend

pytestmark = pytest.mark.usefixtures("private_registry")


@pytest.fixture
def empty_kernel_cache(monkeypatch):
    monkeypatch.setattr(backend, "_KERNELS", {})


def register_formula(formula, size=1):
    members = {"size": size, "functions": lambda self, x: formula(x)}
    return kanzoo.register_basis("formula")(type("Formula", (kanzoo.Basis,), members))


def test_user_basis_gets_kernels(target, used_kernels):
    register_formula(lambda x: [torch.sin(x), 1 / (1 + x**2)], size=2)
    check_against_reference(kanzoo.KANLinear(3, 2, basis="formula"), (7, 3))
    check_against_reference(kanzoo.KANActivation(3, basis="formula"), (7, 3))
    assert set(used_kernels) == {f"{target}.FormulaExpansion", f"{target}.FormulaChannelwise"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "formula",
    [
        lambda x: [torch.special.i0e(x)],
        lambda x: list((x[..., None] - x.new_ones(1)).tanh().unbind(-1)),
        lambda x: [x.double().sin().to(x.dtype) if x.ndim else x],
    ],
    ids=["unknown function", "indexing", "shape"],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_untranslatable_formula_runs_on_the_reference(target, used_kernels, formula, is_compiled):
    torch.compiler.reset()
    register_formula(formula)
    layer = kanzoo.KANLinear(3, 2, basis="formula")
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    check_against_reference(layer, (7, 3), call=call)
    assert set(used_kernels) == {None}


def test_redefined_basis_gets_new_kernels():
    layers = []
    for function in (torch.sin, torch.cos):
        register_formula(lambda x, function=function: [function(x)])
        layers.append(kanzoo.KANLinear(1, 1, bias=False, basis="formula", base=None))
    x = torch.randn(5, 1)
    torch.testing.assert_close([layer(x) for layer in layers], [x.sin() * layers[0].weight, x.cos() * layers[1].weight])


@pytest.mark.parametrize("parent", ["bspline", "uneven_bspline", "rbf"])
@pytest.mark.parametrize("backend_name", ["auto", "eager"])
def test_basis_subclass_is_evaluated_with_its_overridden_functions(parent, backend_name):
    @kanzoo.register_basis("squared")
    class Squared(registry._REGISTRY[parent]):
        def functions(self, x):
            return [value**2 for value in super().functions(x)]

    kanzoo.set_backend(backend_name)
    basis, x = Squared(grid_size=12), torch.randn(300, 4, requires_grad=True)
    layer = kanzoo.KANLinear(4, 3, bias=False, basis="squared", grid_size=12)
    activation = perturb_parameters(kanzoo.KANActivation(4, basis="squared", grid_size=12, init="silu"))
    features = torch.stack(basis.planes(x), dim=1)
    actual = [layer(x), activation(x)]
    expected = [features.flatten(1) @ layer.weight.T, (features * activation.coefficients).sum(1)]
    torch.testing.assert_close(actual, expected)
    x_grads = [torch.autograd.grad(sum(y.sum() for y in outputs), x) for outputs in (actual, expected)]
    torch.testing.assert_close(*x_grads, atol=1e-4, rtol=1e-4)


def test_grid_changes_keep_a_spline_subclass():
    @kanzoo.register_basis("squared")
    class Squared(registry._REGISTRY["bspline"]):
        def functions(self, x):
            return [value**2 for value in super().functions(x)]

    layer, x = kanzoo.KANLinear(2, 1, basis="squared"), torch.randn(200, 2)
    with pytest.raises(kanzoo.KanzooError, match="squared basis has no grid to change"):
        kanzoo.science.adapt_grid(layer, x)
    kanzoo.science.extend_grid(layer, x, grid_size=8)
    assert layer.basis == Squared(grid_size=8)


def test_kernels_use_a_users_derivatives(target):
    @kanzoo.register_basis("straight_through")
    class StraightThrough(kanzoo.Basis):
        size = 1

        def functions(self, x):
            return [x.floor()]

        def with_slopes(self, x):
            return [x.floor()], [torch.ones_like(x)]

    layer = kanzoo.KANLinear(1, 1, basis="straight_through", base=None)
    x = torch.randn(5, 1, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(layer(x).sum(), x)[0], layer.weight.expand(5, 1))


@pytest.mark.parametrize("degree", range(2, 8))
def test_spline_derivatives_match_autograd(degree):
    basis = registry.create_basis("bspline", degree=degree, grid_range=(-2, 2))
    x = torch.cat([4 * torch.randn(200), torch.arange(-9.0, 9)]).double()
    assert basis.has_custom_derivatives
    torch.testing.assert_close(basis.with_slopes(x), torch.func.jvp(basis.functions, (x,), (torch.ones_like(x),)))


@pytest.mark.parametrize(
    ("backend_name", "small_kernels", "large_kernels"),
    [
        ("auto", "cpu.FormulaExpansion", None),
        ("compiled", "cpu.FormulaExpansion", "cpu.FormulaExpansion"),
        pytest.param(
            "triton",
            f"{'cpu' if 'cuda' in DEVICES else 'cuda'}.FormulaExpansion",
            None,
            marks=[needs_triton, pytest.mark.gpu],
        ),
    ],
)
def test_backend_name_selects_kernels(used_kernels, backend_name, small_kernels, large_kernels):
    kanzoo.set_backend(backend_name)
    for degree in (3, 50):
        check_against_reference(kanzoo.KANLinear(3, 2, basis="monomial", degree=degree), (7, 3))
    assert used_kernels == [small_kernels] * 2 + [large_kernels] * 2


@pytest.mark.slow
def test_eager_backend_imports_no_compiler():
    code = "import sys, torch, kanzoo; kanzoo.KAN([2, 2])(torch.ones(3, 2)).sum().backward(); print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"KANZOO_BACKEND": "eager"}, text=True
    )
    assert "kanzoo.ops.linear" in modules.split()
    assert not {"numba", "llvmlite", "kanzoo.ops.cpu", "kanzoo.ops.cuda"} & set(modules.split())


@pytest.mark.slow
@pytest.mark.usefixtures("empty_kernel_cache")
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("create_layer", [lambda: kanzoo.KANLinear(3, 2), lambda: kanzoo.KANActivation(3)])
def test_build_failure_warns_once_and_uses_the_reference(target, monkeypatch, create_layer, is_compiled):
    def fail_to_build(*_, **__):
        error_class = KernelBuildError if target == "cpu" else RuntimeError
        raise error_class("Failed to find C compiler")

    torch.compiler.reset()
    monkeypatch.setattr(
        "kanzoo.ops.cpu.launch._load_loop" if target == "cpu" else "torch.cuda.device_of", fail_to_build
    )
    layer = create_layer()
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    with pytest.warns(RuntimeWarning, match="cannot build its kernels.*C compiler"):
        check_against_reference(layer, (7, 3), call=call)
    check_against_reference(layer, (7, 3), call=call)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
def test_gpu_without_a_c_compiler_uses_the_reference(tmp_path):
    code = (
        "import torch, kanzoo; layer, x = kanzoo.KANLinear(3, 2).cuda(), torch.randn(5, 3).cuda(); "
        "torch.testing.assert_close(layer(x), torch.vmap(layer)(x)); layer(x).sum().backward(); "
        "assert not kanzoo.ops.backend.can_build_triton(x.device)"
    )
    environment = os.environ | {"CC": "/bin/false", "TRITON_CACHE_DIR": str(tmp_path)}
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert process.returncode == 0 and process.stderr.count("cannot build its kernels") == 1, process.stderr


def test_dispatch_modes_intercept_every_operation():
    layer, x = perturb_parameters(kanzoo.KANLinear(3, 2, grid_size=8)), torch.randn(200, 3)
    with torch.no_grad():
        graph = make_fx(layer)(x)
        torch.testing.assert_close(graph(2 * x), layer(2 * x))
        with FlopCounterMode(display=False) as counter:
            layer(x)
    assert counter.get_total_flops() == 2 * len(x) * layer.weight.numel()


@pytest.mark.parametrize(
    ("create_layer", "name"),
    [
        (lambda: kanzoo.KANLinear(4, 3), "weight"),
        (lambda: kanzoo.KANLinear(4, 3, basis="uneven_bspline"), "knots"),
        (lambda: kanzoo.KANActivation(4), "coefficients"),
        (lambda: kanzoo.WavKANLinear(4, 3), "shift"),
    ],
)
def test_replaced_tensor_of_wrong_shape_is_an_error(create_layer, name):
    layer = create_layer()
    truncated = copy.deepcopy(getattr(layer, name).detach()[:, :2])
    with pytest.raises(kanzoo.KanzooError, match=f"{name} has shape"):
        torch.func.functional_call(layer, {name: truncated}, torch.randn(200, 4))
