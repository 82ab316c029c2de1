"""Tests that each private torch name still behaves as `kanzoo._compat` assumes."""

import re

import pytest
import torch
from helpers import ROOT
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import kanzoo
from kanzoo import _compat


def test_private_torch_names_appear_only_in_compat():
    pattern = re.compile(r"\b(torch|forward_ad)[\w.]*\._[A-Za-z]|from torch\S* import _|\._(for|back)ward_(pre_)?hooks")
    paths = [path for name in ("kanzoo", "benchmarks", "tools") for path in (ROOT / name).rglob("*.py")]
    assert [path.name for path in paths if pattern.search(path.read_text(encoding="utf-8"))] == ["_compat.py"]


@pytest.mark.slow
def test_is_exporting_is_false_under_compile():
    class AddFlag(nn.Module):
        def forward(self, x):
            return x + _compat.is_exporting()

    x = torch.zeros(())
    compiled = torch.compile(AddFlag(), fullgraph=True, backend="eager")
    exported = torch.export.export(AddFlag(), (x,))
    assert [module(x).item() for module in (AddFlag(), compiled, exported.module())] == [0, 0, 1]


def test_is_transform_active_covers_vmap_and_forward_mode():
    assert not _compat.is_transform_active()
    assert torch.vmap(lambda x: x + _compat.is_transform_active())(torch.zeros(1)).item() == 1
    with forward_ad.dual_level():
        assert _compat.is_transform_active()


def test_nested_forward_derivatives_match_autograd():
    layer, x = kanzoo.KANLinear(3, 1, dtype=torch.float64), torch.randn(3, dtype=torch.float64)
    expected = torch.autograd.functional.hessian(lambda x: layer(x).sum(), x)
    torch.testing.assert_close(torch.func.jacfwd(torch.func.jacfwd(layer))(x)[0], expected)


@pytest.mark.parametrize("is_batched", [False, True])
def test_is_batched_gradient_follows_is_grads_batched(is_batched):
    x, flags = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: flags.append(_compat.is_batched_gradient(grad) or _compat.is_transform_active()))
    torch.autograd.grad(y, x, torch.eye(2) if is_batched else torch.ones(2), is_grads_batched=is_batched)
    assert flags == [is_batched]


def test_is_dispatch_mode_active_inside_a_mode():
    with FlopCounterMode(display=False):
        assert _compat.is_dispatch_mode_active()
    assert not _compat.is_dispatch_mode_active()


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks_detects_each_kind(kind):
    module = nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        assert _compat.has_hooks(module)
    assert not _compat.has_hooks(module)


def test_torch_library_exports_parallel_for():
    assert hasattr(_compat.load_torch_library(), "torch_parallel_for")


def test_foreach_operations_match_tensor_methods():
    tensor, end = torch.randn(2, 3)
    expected = (tensor.lerp(end, 0.25) * 2).add(end, alpha=3)
    torch.testing.assert_close(_compat.foreach_lerp([tensor], [end], 0.25)[0], tensor.lerp(end, 0.25))
    _compat.foreach_lerp_([tensor], [end], 0.25)
    _compat.foreach_mul_([tensor], 2)
    _compat.foreach_add_([tensor], [end], alpha=3)
    torch.testing.assert_close(tensor, expected)


def test_scaled_mm_applies_both_scales():
    matrix = torch.randn(16, 16).to(torch.float8_e4m3fn)
    product = _compat.scaled_mm(matrix, matrix.T, torch.tensor(2.0), torch.tensor(3.0), out_dtype=torch.float32)
    torch.testing.assert_close(product, 6 * matrix.float() @ matrix.float().T)


def test_full_precision_knots_follow_all_but_16_bit_casts():
    module = _compat.FullPrecisionKnots()
    module.register_buffer("knots", torch.tensor([1.0001]))
    assert module.half().knots.item() == pytest.approx(1.0001) and module.double().knots.dtype == torch.float64
    assert module.to("meta", torch.bfloat16).knots.is_meta


def test_unwrap_compiled_modules_restores_the_original_keys():
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(1, 1)))
    expected = list(model.state_dict())
    model[0][0] = torch.compile(model[0][0], backend="eager")
    with _compat.unwrap_compiled_modules(model):
        assert list(model.state_dict()) == expected
    assert list(model.state_dict()) != expected == list(_compat.remove_compiled_prefixes(model.state_dict()))
