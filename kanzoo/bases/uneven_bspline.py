"""B-splines on non-uniform knots, which may differ between inputs."""

import inspect

import torch
from torch import Tensor

from kanzoo.bases.bspline import BSpline
from kanzoo.bases.registry import register_basis


@register_basis("uneven_bspline")
class UnevenBSpline(BSpline):
    """B-splines on knots that the layer stores, one row for each input. The initial knots are those of `bspline`."""

    def get_initial_knots(self) -> list[float] | None:
        # A subclass whose `functions` takes only `x` stays on the uniform grid.
        if "knots" not in inspect.signature(self.functions).parameters:
            return None
        return [self.grid_range[0] + self.spacing * k for k in range(-self.degree, self.size + 1)]

    def is_off_grid(self, x: Tensor, knots: Tensor | None = None) -> Tensor:
        if knots is None:
            return super().is_off_grid(x)
        return (x < knots[:, self.degree]) | (x > knots[:, self.size])

    def functions(self, x: Tensor, knots: Tensor | None = None) -> list[Tensor]:
        """Evaluate the Cox-de Boor recursion for `x` of shape `(..., in_features)`.

        `knots` has shape `(in_features, size + degree + 1)`, and each row is non-decreasing. If it is `None`, the
        functions are those of the uniform grid.
        """
        if knots is None:
            return super().functions(x)
        knots = knots.to(x.dtype).T
        values = [((x >= knots[k]) & (x < knots[k + 1])).to(x.dtype) for k in range(len(knots) - 1)]
        for degree in range(1, self.degree + 1):
            inverse_widths = invert_width(knots[degree:] - knots[:-degree])
            left_terms = [value * inverse_widths[k] * (x - knots[k]) for k, value in enumerate(values)]
            values = [left_terms[k] + values[k + 1] - left_terms[k + 1] for k in range(len(values) - 1)]
        return values


def invert_width(width: Tensor) -> Tensor:
    """Return `1 / width`, or zero for the empty interval between repeated knots."""
    return torch.where(width > 0, width.reciprocal(), 0)
