"""The layer of Wav-KAN, with a shifted and scaled wavelet on every edge."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from kanzoo.bases.mother_wavelets import WAVELETS, evaluate_edge
from kanzoo.bases.registry import WAVKAN
from kanzoo.errors import check_choice
from kanzoo.layers.base import FunctionLayer, MaskedEdges, OperationCounts, validate_sizes
from kanzoo.layers.initialization import create_normal_quadrature
from kanzoo.layers.torch_interop import map_nested, record_forward
from kanzoo.ops.dispatch import run_operation
from kanzoo.ops.precision import to_compute_dtype
from kanzoo.ops.wavelet import WaveletEdges

# Initial shifts are drawn from this many evenly spaced values.
_INITIAL_SHIFT_COUNT = 33


class WavKANLinear(MaskedEdges, FunctionLayer):
    """A replacement for `nn.Linear` with the function `weight * wavelet((x - shift) * inverse_scale)` on every edge.

    It maps `(..., in_features)` to `(..., out_features)`. The parameters `weight`, `shift` and `inverse_scale` all have
    shape `(out_features, in_features)`. The scale is stored as its inverse, so that training cannot divide by zero.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        wavelet: The mother wavelet: `"mexican_hat"`, `"morlet"`, `"dog"`, `"meyer"` or `"shannon"`.
        bias: Whether to add a learnable bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    basis_name = WAVKAN

    def __init__(
        self,
        in_features: int,
        out_features: int,
        wavelet: str = "mexican_hat",
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = validate_sizes(in_features=in_features, out_features=out_features)
        check_choice("wavelet", wavelet, WAVELETS)
        self.wavelet = wavelet
        self.weight = nn.Parameter(torch.empty(self.out_features, self.in_features, device=device, dtype=dtype))
        self.shift = nn.Parameter(torch.empty_like(self.weight))
        self.inverse_scale = nn.Parameter(torch.empty_like(self.weight))
        self.bias = nn.Parameter(self.weight.new_empty(self.out_features)) if bias else None
        self.reset_parameters()

    def create_initial_tensors(self) -> dict[str, Tensor]:
        """Return shifts in [-1.5, 1.5], and weights that map a standard normal input to mean 0 and variance 1."""
        x, density = create_normal_quadrature()
        shifts = torch.linspace(-1.5, 1.5, _INITIAL_SHIFT_COUNT, dtype=x.dtype, device=x.device)
        values = WAVELETS[self.wavelet](x - shifts[:, None])
        means = values @ density
        variance = (values.square() @ density - means.square()).mean().item()
        weight = torch.randn_like(to_compute_dtype(self.weight)) * (self.in_features * variance) ** -0.5
        indices = torch.randint_like(weight, _INITIAL_SHIFT_COUNT, dtype=torch.long)
        tensors = {"weight": weight, "shift": shifts.to(weight)[indices], "inverse_scale": torch.ones_like(weight)}
        if self.bias is not None:
            tensors["bias"] = -(weight * means.to(weight)[indices]).sum(1)
        return tensors

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer.

        Args:
            x: The input, of shape `(..., in_features)`.

        Returns:
            The output, of shape `(..., out_features)`.
        """
        if isinstance(x, Proxy):
            return record_forward(WavKANLinear, self, x)
        if x.is_nested:
            return map_nested(partial(WavKANLinear.forward, self), x)
        rows = self.flatten_rows(x, self.in_features)
        rows = rows.double() if self.weight.dtype == torch.float64 else rows
        y = run_operation(WaveletEdges(self.wavelet), rows, self.get_masked_weight(), self.shift, self.inverse_scale)
        return (y if self.bias is None else y + self.bias).view(*x.shape[:-1], self.out_features)

    def evaluate_edges(self, x: Tensor, outputs: slice = slice(None)) -> Tensor:
        """Evaluate each edge function. Summing over the last axis and adding the bias gives the layer's output.

        Args:
            x: The input, of shape `(rows, in_features)`.
            outputs: The output features whose edges are evaluated. By default, all of them.

        Returns:
            The values, of shape `(rows, outputs, in_features)`.
        """
        parameters = (parameter[outputs] for parameter in (self.get_masked_weight(), self.shift, self.inverse_scale))
        return evaluate_edge(self.wavelet, to_compute_dtype(x)[:, None], *parameters)

    def evaluate_functions(self, x: Tensor, functions: slice = slice(None)) -> Tensor:
        return self.evaluate_edges(x, functions)

    def count_operations(self) -> OperationCounts:
        # Each edge has one multiply-add for the wavelet's argument, and one for its weight.
        return OperationCounts(2 * self.weight.numel(), basis_evaluations=self.weight.numel())

    def get_options(self) -> dict[str, str]:
        return {"wavelet": self.wavelet}

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, wavelet={self.wavelet!r}, bias={self.bias is not None}"
