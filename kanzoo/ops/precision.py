"""The dtypes and the memory layout that operations compute in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

# A matrix in FP8, its contiguous transpose, and the scale that restores their values. A layout that the caller did not
# request is `None`.
type QuantizedMatrix = tuple[Any, Any, Tensor]

_NO_CONTEXT = nullcontext()


def to_compute_dtype(x: Tensor) -> Tensor:
    """Return `x` in the precision that functions are evaluated in: float32 or float64."""
    return x if x.dtype == torch.float64 else x.float()


def to_buffer(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `tensor` as contiguous memory that a kernel can read, converted to `dtype` unless that is `None`."""
    tensor = (tensor if dtype in (None, tensor.dtype) else tensor.to(dtype)).contiguous()
    # Autograd may pass a gradient of zeros that has no memory.
    return tensor if tensor.data_ptr() else tensor.clone()


def to_buffers(*tensors: Tensor | None, dtype: torch.dtype | None = None) -> list[Any]:
    """Apply `to_buffer` to each tensor. `None` stays `None`."""
    return [None if tensor is None else to_buffer(tensor, dtype) for tensor in tensors]


def to_autocast_dtype(parameter: Tensor) -> Tensor:
    """Return a matrix product's parameter in the dtype that autocast, if it is enabled, would give it."""
    if _is_autocast_enabled(parameter) and parameter.dtype != torch.float64:
        return parameter.to(torch.get_autocast_dtype(parameter.device.type))
    return parameter


def disable_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if _is_autocast_enabled(x) else _NO_CONTEXT


def _is_autocast_enabled(x: Tensor) -> bool:
    # Reading `x.device.type` takes longer than the rest of this function.
    if x.is_cpu or x.is_cuda:
        return torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)
