"""Edges that are fixed to named functions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from kanzoo.errors import check_choice, check_int
from kanzoo.layers.base import KANModule


def _create_power_function(exponent: float) -> Callable[[Tensor], Tensor]:
    return partial(torch.pow, exponent=exponent)


# The keys are the names that pykan uses.
NAMED_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "0": partial(torch.mul, other=0),
    "x": torch.clone,
    "1/x": torch.reciprocal,
    **{f"x^{exponent}": _create_power_function(exponent) for exponent in (0.5, 1.5, 2, 3, 4, 5)},
    **{f"1/x^{exponent}": _create_power_function(-exponent) for exponent in (0.5, 2, 3, 4, 5)},
    "1/sqrt(x)": torch.rsqrt,
    "sgn": torch.sign,
    "gaussian": lambda x: torch.exp(-x * x),
    **{name: getattr(torch, name) for name in ("sqrt", "exp", "log", "abs", "sin", "cos", "tan", "tanh")},
    **{name: getattr(torch, name) for name in ("arcsin", "arccos", "arctan", "arctanh")},
}


class SymbolicEdges(KANModule):
    """Computes `c * f(a * x + b) + d` on each listed edge, and sums the edges of each output.

    Each edge is `(output index, input index, name of f)`. The parameter `affine` has a row `(a, b, c, d)` for each.
    """

    def __init__(self, in_features: int, out_features: int, edges: Sequence[Sequence[int | str]]) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.edges = [(int(output_index), int(input_index), str(name)) for output_index, input_index, name in edges]
        for output_index, input_index, name in self.edges:
            check_int("A symbolic edge's output", output_index, 0, out_features - 1)
            check_int("A symbolic edge's input", input_index, 0, in_features - 1)
            check_choice("symbolic function", name, NAMED_FUNCTIONS)
        self.affine = nn.Parameter(torch.empty(len(self.edges), 4))
        self.reset_parameters()

    def create_initial_tensors(self) -> dict[str, Tensor]:
        return {"affine": self.affine.new_tensor([1.0, 0.0, 1.0, 0.0])}

    def forward(self, x: Tensor) -> Tensor:
        sums = [x.new_zeros(x.shape[:-1], dtype=self.affine.dtype)] * self.out_features
        for output_index, _, value in self._iterate_edge_values(x):
            sums[output_index] = sums[output_index] + value
        return torch.stack(sums, dim=-1)

    def evaluate_edges(self, x: Tensor) -> Tensor:
        """Return the value of each edge as `(rows, out_features, in_features)`, with zeros for unlisted edges."""
        values = self.affine.new_zeros(len(x), self.out_features, self.in_features)
        for output_index, input_index, value in self._iterate_edge_values(x):
            values[:, output_index, input_index] += value
        return values

    def _iterate_edge_values(self, x: Tensor) -> Iterator[tuple[int, int, Tensor]]:
        for (output_index, input_index, name), (a, b, c, d) in zip(self.edges, self.affine, strict=True):
            yield output_index, input_index, c * NAMED_FUNCTIONS[name](a * x[..., input_index] + b) + d
