"""The linear layer with its three matrix products in FP8, with per-tensor scaling."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kanzoo._compat import scaled_mm
from kanzoo.errors import KanzooError
from kanzoo.ops.expansion import Expansion
from kanzoo.ops.linear import Linear
from kanzoo.ops.operators import register_operators
from kanzoo.ops.precision import QuantizedMatrix, to_compute_dtype
from kanzoo.ops.reference import Gradients

ALIGNMENT = 16
_VALUE_DTYPE, _GRADIENT_DTYPE = torch.float8_e4m3fn, torch.float8_e5m2


def check_support(device: torch.device) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        raise KanzooError(
            f"FP8 needs an NVIDIA GPU of compute capability 8.9 or more, which {device} is not: use bf16."
        )


@register_operators
class LinearFP8(Linear):
    """Each product needs both operands contiguous along the axis that it sums over, so backward writes transposes."""

    name = "linear_fp8"

    def get_row_numel(
        self, kernels: Expansion | None, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None
    ) -> int:
        return weight.shape[1]

    def forward(
        self, kernels: Expansion | None, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None
    ) -> Tensor:
        features, _, features_scale = self._quantize_features(kernels, x, knots, transposed=False)
        matrix, _, weight_scale = _quantize_matrix(kernels, weight, _VALUE_DTYPE, row_major=True, transposed=False)
        # The product adds a bias only to a 16-bit result.
        fused_bias = bias if weight.element_size() == 2 else None
        y = scaled_mm(features, matrix.T, features_scale, weight_scale, fused_bias, out_dtype=weight.dtype)
        return y + bias if bias is not None and fused_bias is None else y

    def backward(
        self,
        kernels: Expansion | None,
        grad: Tensor,
        needs_input_grad: Sequence[bool],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        knots: Tensor | None,
    ) -> Gradients:
        # The added rows have a gradient of zero, so they add nothing to the weight's.
        padding = -len(x) % ALIGNMENT
        padded_x, padded_grad = (F.pad(rows, (0, 0, 0, padding)) if padding else rows for rows in (x, grad))
        grad_matrix, grad_transposed, grad_scale = _quantize_matrix(
            kernels, padded_grad, _GRADIENT_DTYPE, *needs_input_grad[:2]
        )
        x_grad = weight_grad = None
        if needs_input_grad[0]:
            _, transposed, scale = _quantize_matrix(kernels, weight, _VALUE_DTYPE, row_major=False, transposed=True)
            features_grad = scaled_mm(grad_matrix, transposed.T, grad_scale, scale, out_dtype=weight.dtype)
            x_grad = self.get_expansion(kernels).backward(features_grad[: len(x)], x, knots)
        if needs_input_grad[1]:
            _, transposed, scale = self._quantize_features(kernels, padded_x, knots, transposed=True)
            weight_grad = scaled_mm(grad_transposed, transposed.T, grad_scale, scale, out_dtype=weight.dtype)
        return x_grad, weight_grad, grad.sum(0) if needs_input_grad[2] else None, None

    def _quantize_features(
        self, kernels: Expansion | None, x: Tensor, knots: Tensor | None, transposed: bool
    ) -> QuantizedMatrix:
        if kernels is not None and hasattr(kernels, "quantize_features"):
            return kernels.quantize_features(x, _VALUE_DTYPE, not transposed, transposed)
        features = self.get_expansion(kernels).forward(x, knots, x.dtype)
        return _quantize_matrix(kernels, features, _VALUE_DTYPE, not transposed, transposed)


def _quantize_matrix(
    kernels: Expansion | None, matrix: Tensor, dtype: torch.dtype, row_major: bool, transposed: bool
) -> QuantizedMatrix:
    """Return `matrix` in FP8, its contiguous transpose, and the scale that restores them. Each layout is optional."""
    if kernels is not None and hasattr(kernels, "quantize_matrix"):
        return kernels.quantize_matrix(matrix, dtype, row_major, transposed)
    matrix = to_compute_dtype(matrix)
    limit = torch.finfo(dtype).max
    # The scale ignores NaN and infinity, so that a non-finite row does not affect the other rows.
    scale = matrix.abs().float().nan_to_num(0, 0).amax().clamp(min=1e-12) / limit
    quantized = (matrix / scale).clamp(-limit, limit).to(dtype)
    return quantized.contiguous() if row_major else None, quantized.T.contiguous() if transposed else None, scale
