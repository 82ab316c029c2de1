"""The channelwise operation: a weighted sum of each channel's basis features, optionally multiplied by a gate."""

from torch import Tensor

from kanzoo.bases.rational import NUM_COEFFICIENTS, evaluate_rational
from kanzoo.bases.registry import RATIONAL
from kanzoo.ops.basis_keys import get_basis
from kanzoo.ops.operation import Operation, check_knots, check_shape
from kanzoo.ops.operators import register_operators
from kanzoo.ops.precision import to_compute_dtype
from kanzoo.ops.reference import expand, sum_products


@register_operators
class Channelwise(Operation):
    """`x` and `gate` are `(rows, channels)`, and `coefficients` is `(coefficient_count, channels)`.

    `formula_key` is the key of a basis, or `RATIONAL`. The output has the dtype of `x`.
    """

    name = primitive = "channelwise"
    row_input_count = 2

    def compute_reference(self, x: Tensor, gate: Tensor | None, coefficients: Tensor, knots: Tensor | None) -> Tensor:
        inputs, terms = to_compute_dtype(x), to_compute_dtype(coefficients).unbind()
        if self.formula_key == RATIONAL:
            y = evaluate_rational(inputs, terms)
        else:
            basis = get_basis(self.formula_key)
            y = sum_products(expand(inputs, basis, knots, inputs.dtype).chunk(basis.basis_feature_count, -1), terms)
        return (y if gate is None else y * gate).to(x.dtype)

    def check_parameters(self, x: Tensor, gate: Tensor | None, coefficients: Tensor, knots: Tensor | None) -> None:
        if self.formula_key == RATIONAL:
            check_shape("coefficients", coefficients, NUM_COEFFICIENTS, x.shape[1])
        else:
            basis = get_basis(self.formula_key)
            check_shape("coefficients", coefficients, basis.basis_feature_count, x.shape[1])
            check_knots(knots, basis, x.shape[1])

    def get_row_numel(
        self, kernels: object, x: Tensor, gate: Tensor | None, coefficients: Tensor, knots: Tensor | None
    ) -> int:
        return 0 if kernels else coefficients.numel()

    def create_output(self, x: Tensor, *_: Tensor | None) -> Tensor:
        return x.new_empty(x.shape)
