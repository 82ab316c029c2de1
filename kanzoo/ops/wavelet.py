"""The Wav-KAN operation, in which each edge function is a shifted and scaled wavelet."""

from torch import Tensor

from kanzoo.bases.mother_wavelets import evaluate_edge
from kanzoo.ops.operation import Operation, check_shape
from kanzoo.ops.operators import register_operators
from kanzoo.ops.precision import to_compute_dtype


@register_operators
class WaveletEdges(Operation):
    """`x` is `(rows, in)`, and `weight`, `shift` and `inverse_scale` are `(out, in)`. `formula_key` is the wavelet."""

    name = primitive = "wavelet"

    def compute_reference(self, x: Tensor, weight: Tensor, shift: Tensor, inverse_scale: Tensor) -> Tensor:
        edges = evaluate_edge(self.formula_key, to_compute_dtype(x)[:, None], weight, shift, inverse_scale)
        return edges.sum(2).to(weight.dtype)

    def check_parameters(self, x: Tensor, weight: Tensor, shift: Tensor, inverse_scale: Tensor) -> None:
        for name, parameter in (("weight", weight), ("shift", shift), ("inverse_scale", inverse_scale)):
            check_shape(name, parameter, weight.shape[0], x.shape[1])

    def get_row_numel(self, kernels: object, x: Tensor, weight: Tensor, *_: Tensor) -> int:
        # Autograd keeps several values for each edge.
        return 0 if kernels else 4 * weight.numel()
