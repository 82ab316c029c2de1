"""Compiles the Triton kernels of each kind of layer, and lists their resource usage."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import triton

import kanzoo
from benchmarks.h100 import machine_code
from benchmarks.timing import Row, use_backend


def _create_cases() -> dict[str, tuple[torch.nn.Module, tuple[int, ...], int]]:
    """Return `(layer, input_shape, input_count)` for each case."""
    fp8_layer = kanzoo.KANLinear(256, 256).bfloat16()
    fp8_layer.uses_fp8 = True
    return {
        "spline, FP8": (fp8_layer, (16, 256), 1),
        "spline, 64 -> 64": (kanzoo.KANLinear(64, 64, grid_size=5).bfloat16(), (16, 64), 1),
        "spline, 256 -> 256": (kanzoo.KANLinear(256, 256, grid_size=5).bfloat16(), (16, 256), 1),
        "spline, grid 64": (kanzoo.KANLinear(256, 16, grid_size=64).bfloat16(), (16, 256), 1),
        "spline on knots": (kanzoo.KANLinear(256, 16, basis="uneven_bspline").bfloat16(), (16, 256), 1),
        "shared spline": (kanzoo.KANActivation(256).bfloat16(), (16, 256), 1),
        "gated spline": (kanzoo.KANActivation(256, init="silu").bfloat16(), (16, 256), 2),
        "shared spline, grid 64": (kanzoo.KANActivation(256, grid_size=64).bfloat16(), (16, 256), 1),
        "shared spline on knots": (kanzoo.KANActivation(256, basis="uneven_bspline").bfloat16(), (16, 256), 1),
        "shared rational": (kanzoo.KANActivation(256, basis="rational").bfloat16(), (16, 256), 1),
        "per-edge wavelet": (kanzoo.WavKANLinear(64, 64).bfloat16(), (16, 64), 1),
        "GRU": (kanzoo.KANGRU(8, 74, kan="recurrent").bfloat16(), (4, 16, 8), 1),
        "LSTM, float32": (kanzoo.KANLSTM(8, 64, kan="input"), (4, 16, 8), 1),
    }


def analyze_kernels() -> Iterator[Row]:
    """List each kernel of a forward and a backward pass. Instruction counts are per input element, or per edge."""
    launches: list[Row] = []
    original_run = triton.JITFunction.run

    def compile_and_record(kernel: triton.JITFunction, *arguments: Any, **options: Any) -> None:
        compiled_kernel = original_run(kernel, *arguments, **options | {"warmup": True})
        usage = machine_code.read_resource_usage(compiled_kernel)
        named_arguments = dict(zip(kernel.arg_names, arguments, strict=False)) | options
        tile_numel = named_arguments.get("BLOCK_ROWS", 1) * named_arguments["BLOCK_COLUMNS"]
        thread_count = machine_code.TARGET.warp_size * compiled_kernel.metadata.num_warps
        # A recurrence's loops are nested, so no single loop body corresponds to one element.
        is_recurrence = "STATE_COUNT" in named_arguments
        launches.append(
            {
                "kernel": kernel.__name__.strip("_"),
                "instructions": "" if is_recurrence else round(usage.instruction_count * thread_count / tile_numel),
                "registers": usage.register_count,
                "spilt bytes": usage.spilled_bytes,
                "shared bytes": compiled_kernel.metadata.shared,
            }
        )

    with (
        mock.patch.object(triton.JITFunction, "run", compile_and_record),
        mock.patch("kanzoo.ops.backend._INTERPRETS_TRITON", True),
    ):
        for name, (layer, shape, input_count) in _create_cases().items():
            x = next(layer.parameters()).new_zeros(shape).requires_grad_()
            with use_backend("triton"):
                y = layer(*[x] * input_count)
                (y[0] if isinstance(y, tuple) else y).sum().backward()
            yield from ({"layer": name} | launch for launch in launches)
            launches.clear()
