"""A wavelet on every edge, on a CPU. The edges' values exist only in registers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kanzoo.ops.cpu.launch import LANES, Loop
from kanzoo.ops.precision import to_buffer
from kanzoo.ops.programs import Programs, trace_wavelet
from kanzoo.ops.reference import Gradients

_PARAMETER_COUNT = 3


class WaveletKernels:
    def __init__(self, programs: Programs, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._forward = Loop("loops.wavelet_forward", programs.values, _PARAMETER_COUNT)
        self._backward = Loop("loops.wavelet_backward", programs.gradients, _PARAMETER_COUNT)

    def forward(self, x: Tensor, *parameters: Tensor) -> Tensor:
        output_count, column_count = parameters[0].shape
        stacked = torch.stack(parameters, 1).to(self.dtype)
        y = stacked.new_empty(len(x), output_count)
        buffers = to_buffer(x, self.dtype), to_buffer(stacked), y
        self._forward.launch(y.numel(), column_count, *buffers, column_count, output_count)
        return y.to(parameters[0].dtype)

    def backward(self, grad: Tensor, _: Sequence[bool], x: Tensor, *parameters: Tensor) -> Gradients:
        stacked = to_buffer(torch.stack(parameters, 1), self.dtype)
        x_grad, stacked_grad = stacked.new_zeros(x.shape), torch.zeros_like(stacked)
        buffers = to_buffer(x, self.dtype), stacked, to_buffer(grad, self.dtype), x_grad, stacked_grad
        self._backward.launch(math.ceil(x.shape[1] / LANES), LANES * grad.numel(), *buffers, *x.shape, grad.shape[1])
        return x_grad, *stacked_grad.unbind(1)


def create_kernels(wavelet: str, dtype: torch.dtype, max_feature_count: int) -> WaveletKernels:
    return WaveletKernels(trace_wavelet(wavelet, dtype), dtype)
