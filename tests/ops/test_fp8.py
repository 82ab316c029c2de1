import importlib.util

import pytest
import torch
from helpers import (
    build_train_command,
    capture_error,
    check_against_reference,
    compute_relative_error,
    measure_saved_tensors,
    run_training,
)

import kanzoo
from kanzoo.ops import fp8


def convert_to_fp8(values, input_dtype, output_dtype, rounding_mode):
    dtype = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}[output_dtype.name]
    limit = torch.finfo(dtype).max
    return torch.tensor(values, device="cpu").clamp(-limit, limit).to(dtype).view(torch.uint8).numpy()


@pytest.fixture
def emulated_fp8(monkeypatch):
    """Allow FP8 on any device. torch emulates the products on a CPU."""
    monkeypatch.setattr(fp8, "check_support", lambda device: None)
    if importlib.util.find_spec("triton"):
        # The interpreter's conversion to FP8 loses the carry when it rounds up.
        monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert_to_fp8)


@pytest.mark.slow
@pytest.mark.usefixtures("emulated_fp8")
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("basis", ["bspline", "uneven_bspline"])
def test_fp8_error_matches_its_three_bit_mantissa(target, is_compiled, basis):
    torch.compiler.reset()
    layer = kanzoo.KANLinear(32, 48, basis=basis)
    assert kanzoo.use_fp8(layer, min_width=16) == 1
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    assert min(check_against_reference(layer, (77, 32), call=call, tolerance=0.08)[:3]) > 0.01
    x = torch.randn(256, 32, requires_grad=True)
    assert measure_saved_tensors(call, x, apart_from=layer.parameters()) <= 2 * x.nbytes
    kanzoo.use_fp8(layer, False)
    check_against_reference(layer, (77, 32))


@pytest.mark.usefixtures("emulated_fp8")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_fp8_scale_ignores_a_non_finite_row(target, value):
    layer, x = kanzoo.KANLinear(32, 48), torch.randn(64, 32)
    expected = layer(x)
    kanzoo.use_fp8(layer, min_width=16)
    x[0, 0] = value
    assert compute_relative_error(layer(x)[1:], expected[1:]) < 0.08


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.usefixtures("emulated_fp8")
def test_fp8_training_needs_a_wide_layer_and_lowers_the_loss(story_file, tmp_path):
    assert "this model has none" in capture_error(build_train_command(story_file, tmp_path, train__precision="fp8"))
    settings = {"model__width": 256, "model__layers": 1, "train__batch_size": 2, "data__held_out": 0.01}
    assert run_training(story_file, tmp_path, train__precision="fp8", **settings)[-1]["val_loss"] < 4.5


def test_fp8_on_an_unsupported_device_is_an_error(story_file, tmp_path, monkeypatch):
    with pytest.raises(kanzoo.KanzooError, match="FP8 needs an NVIDIA GPU"):
        kanzoo.use_fp8(kanzoo.KANLinear(256, 256))
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert "FP8 needs an NVIDIA GPU" in capture_error(build_train_command(story_file, tmp_path, train__precision="fp8"))


def test_use_fp8_checks_the_device_argument(monkeypatch):
    """FSDP2 moves the parameters to the GPU only after this call."""
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (9, 0))
    assert kanzoo.use_fp8(kanzoo.KANLinear(256, 256), device=torch.device("cuda")) == 1
