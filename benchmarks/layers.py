"""Times the forward and backward pass of layers, in milliseconds. A `+c` column is under `torch.compile`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import kanzoo
from benchmarks import peers
from benchmarks.timing import (
    LOWER_BOUND_COLUMN,
    ON_GPU,
    Row,
    Step,
    create_training_step,
    format_times,
    measure_median_milliseconds,
)

# `(row_count, in_features, out_features, grid_size)`
_CPU_SPLINE_SHAPES = [
    (2048, 128, 128, 5),
    (256, 784, 64, 5),
    (32, 16, 16, 5),
    (1024, 512, 512, 5),
    (2048, 64, 64, 20),
    (3000, 48, 40, 100),
]
_GPU_SPLINE_SHAPES = [
    (16384, 768, 768, 5),
    (16384, 768, 3072, 5),
    (32768, 256, 256, 5),
    (131072, 64, 64, 5),
    (16384, 256, 256, 20),
    (256, 64, 64, 5),
]
_ACTIVATION_OPTIONS: dict[str, dict[str, Any]] = {
    "bspline": {},
    "bspline, grid 64": {"grid_size": 64},
    "uneven_bspline": {"basis": "uneven_bspline"},
    "rational": {"basis": "rational"},
}
# pykan allocates several tensors of shape `(row_count, in_features, out_features)`.
_MAX_PYKAN_NUMEL = 1 << 26


def time_splines(quick: bool) -> Iterator[Row]:
    """Time a cubic spline layer, other libraries' layers, and the lower bound: `nn.Linear` on precomputed features."""
    shapes = _GPU_SPLINE_SHAPES if ON_GPU else _CPU_SPLINE_SHAPES
    peer_factories = {} if quick else peers.find_installed_layers()
    for row_count, in_features, out_features, grid_size in [(8, 4, 4, 5)] if quick else shapes:
        input_shape = (row_count, in_features)
        create_layer = partial(kanzoo.KANLinear, in_features, out_features, grid_size=grid_size)
        # A cubic spline has `grid_size + 3` basis functions, and the base activation is one more feature.
        steps = _create_lower_bound_step(row_count, (grid_size + 4) * in_features, out_features)
        steps |= _create_kanzoo_steps(create_layer, input_shape, include_compiled=not quick)
        if ON_GPU and out_features >= 768 and torch.cuda.get_device_capability() >= (8, 9):
            fp8_layer = create_layer(device="cuda")
            kanzoo.use_fp8(fp8_layer)
            steps["kanzoo, fp8"] = create_training_step(fp8_layer, input_shape)
        for name, factory in peer_factories.items():
            if name == "pykan" and row_count * in_features * out_features > _MAX_PYKAN_NUMEL:
                continue
            create_peer = partial(factory, in_features, out_features, grid_size)
            steps[name] = create_training_step(create_peer(), input_shape)
            steps[f"{name} +c"] = create_training_step(create_peer(), input_shape, compiled=True)
        label = f"{row_count} x {in_features} -> {out_features}, grid {grid_size}"
        yield {"shape": label} | _time_steps(steps, quick, reference="kanzoo")


def time_bases(quick: bool) -> Iterator[Row]:
    """Time each basis with its default options, and its lower bound: `nn.Linear` on precomputed features."""
    shapes = [(16384, 768, 768), (16384, 768, 3072)] if ON_GPU else [(2048, 128, 128), (512, 768, 768)]
    for basis in kanzoo.list_bases():
        for row_count, in_features, out_features in [(8, 4, 4)] if quick else shapes:
            create_layer = partial(kanzoo.KANLinear, in_features, out_features, basis=basis)
            steps = _create_lower_bound_step(row_count, create_layer(device="meta").weight.shape[1], out_features)
            steps |= _create_kanzoo_steps(create_layer, (row_count, in_features), include_compiled=False)
            label = f"{row_count} x {in_features} -> {out_features}"
            yield {"basis": basis, "shape": label} | _time_steps(steps, quick)


def time_convolutions(quick: bool) -> Iterator[Row]:
    """Time a 3x3 spline convolution with grid size 5, and its lower bound: `nn.Conv2d` on precomputed features."""
    default_batch_size = 128 if ON_GPU else 16
    shapes = [(default_batch_size, 64, 32), (default_batch_size, 256, 8), (64, 16, 14)]
    for batch_size, channel_count, image_size in [(2, 2, 4)] if quick else shapes:
        # 8 basis functions and the base activation.
        feature_count = 9 * channel_count
        torch_conv = nn.Conv2d(feature_count, channel_count, 3, padding=1)
        torch_conv.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        kan_conv = kanzoo.KANConv2d(channel_count, channel_count, 3, padding=1, grid_size=5)
        features_shape = (batch_size, feature_count, image_size, image_size)
        input_shape = (batch_size, channel_count, image_size, image_size)
        steps = {
            LOWER_BOUND_COLUMN: create_training_step(torch_conv, features_shape, half_input=True),
            "kanzoo": create_training_step(kan_conv, input_shape, half_input=True),
        }
        label = f"{batch_size} x {channel_count} x {image_size} x {image_size} -> {channel_count}"
        yield {"shape": label} | _time_steps(steps, quick)


def time_recurrences(quick: bool) -> Iterator[Row]:
    """Time `nn.GRU(64, 256)` and `KANGRU` layers with 64 inputs and the same parameter count, at batch size 64."""
    parameter_count = _count_parameters(nn.GRU(64, 256))

    def create_matched_layer(kan: str) -> nn.Module:
        def compute_mismatch(hidden_size: int) -> int:
            return abs(_count_parameters(kanzoo.KANGRU(64, hidden_size, kan=kan, device="meta")) - parameter_count)

        return kanzoo.KANGRU(64, min(range(64, 160), key=compute_mismatch), kan=kan)

    layers = {
        "nn.GRU": nn.GRU(64, 256),
        "KANGRU": create_matched_layer("both"),
        "KANGRU, kan=input": create_matched_layer("input"),
    }
    for length in (2,) if quick else (64, 256, 1024):
        steps = {name: create_training_step(_OutputOnly(layer), (length, 64, 64)) for name, layer in layers.items()}
        yield {"steps": length} | _time_steps(steps, quick, reference="nn.GRU")


def time_activations(quick: bool) -> Iterator[Row]:
    """Time `KANActivation` against `nn.GELU`, and `WavKANLinear` against `nn.Linear`."""
    if quick:
        activation_shape, wavelet_shape = (8, 8), (8, 4)
    elif ON_GPU:
        activation_shape, wavelet_shape = (16384, 3072), (2048, 256)
    else:
        activation_shape, wavelet_shape = (2048, 512), (256, 128)

    row_count, feature_count = activation_shape
    for name, options in _ACTIVATION_OPTIONS.items():
        create_activation = partial(kanzoo.KANActivation, feature_count, groups=8, **options)
        steps = {LOWER_BOUND_COLUMN: create_training_step(nn.GELU(), activation_shape, half_input=True)}
        steps |= _create_kanzoo_steps(create_activation, activation_shape, include_compiled=not quick, half_input=True)
        yield {"layer": f"KANActivation {name}, {row_count} x {feature_count}"} | _time_steps(steps, quick)

    row_count, feature_count = wavelet_shape
    create_wavelet_layer = partial(kanzoo.WavKANLinear, feature_count, feature_count)
    steps = _create_lower_bound_step(row_count, feature_count, feature_count)
    steps |= _create_kanzoo_steps(create_wavelet_layer, wavelet_shape, include_compiled=not quick)
    yield {"layer": f"WavKANLinear, {row_count} x {feature_count} -> {feature_count}"} | _time_steps(steps, quick)


class _OutputOnly(nn.Sequential):
    """Wraps a recurrent layer, and returns its output without its state."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self[0](x)[0]


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _create_kanzoo_steps(
    create_layer: Callable[[], nn.Module], shape: tuple[int, ...], include_compiled: bool, half_input: bool = False
) -> dict[str, Step]:
    steps = {"kanzoo": create_training_step(create_layer(), shape, half_input=half_input)}
    if include_compiled:
        torch.compiler.reset()
        steps["kanzoo +c"] = create_training_step(create_layer(), shape, compiled=True, half_input=half_input)
    return steps


def _create_lower_bound_step(row_count: int, in_features: int, out_features: int) -> dict[str, Step]:
    layer = nn.Linear(in_features, out_features)
    return {LOWER_BOUND_COLUMN: create_training_step(layer, (row_count, in_features), half_input=True)}


def _time_steps(steps: dict[str, Step], quick: bool, reference: str = LOWER_BOUND_COLUMN) -> Row:
    return format_times(measure_median_milliseconds(steps, quick), reference)
