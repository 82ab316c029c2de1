"""Gaussian radial basis functions."""

from torch import Tensor

from kanzoo.bases.contract import GridBasis
from kanzoo.bases.mother_wavelets import GAUSSIAN
from kanzoo.bases.registry import register_basis
from kanzoo.errors import check_int


@register_basis("rbf")
class RBF(GridBasis):
    """`grid_size` Gaussians evenly spaced over `grid_range`, with a width equal to their spacing (FastKAN)."""

    grid_size: int = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("grid_size", self.grid_size, 2)

    @property
    def size(self) -> int:
        return self.grid_size

    def functions(self, x: Tensor) -> list[Tensor]:
        scale = 2**0.5 * (self.grid_size - 1) / (self.grid_range[1] - self.grid_range[0])
        position = (x - self.grid_range[0]) * scale
        return [GAUSSIAN(position - 2**0.5 * k) for k in range(self.grid_size)]
