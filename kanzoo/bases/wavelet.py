"""A multiresolution dictionary of wavelets."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kanzoo.bases.contract import RangeBasis
from kanzoo.bases.mother_wavelets import GAUSSIAN, GAUSSIAN_WAVELETS
from kanzoo.bases.registry import register_basis
from kanzoo.errors import check_choice, check_int

MAX_LEVELS = 10


@register_basis("wavelet")
class Wavelet(RangeBasis):
    """A scaling function and, at each level j < `levels`, a wavelet times 2^(j/2) in each of 2^j equal intervals.

    `haar` is orthonormal on `grid_range` and constant outside it. The smooth wavelets have a Gaussian as their scaling
    function. Each interval maps to [-1, 1] in the argument of its wavelet.
    """

    wavelet: str = "mexican_hat"
    levels: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("wavelet", self.wavelet, ("haar", *GAUSSIAN_WAVELETS))
        check_int("levels", self.levels, 1, MAX_LEVELS)

    @property
    def size(self) -> int:
        return 2**self.levels

    def functions(self, x: Tensor) -> list[Tensor]:
        u = self.normalize_input(x)
        if self.wavelet == "haar":
            u = u.clamp(0, 1 - 0.5 / self.size)
            return [torch.ones_like(u), *self._evaluate_wavelets(_evaluate_haar, u)]
        return [GAUSSIAN(2 * u - 1), *self._evaluate_wavelets(GAUSSIAN_WAVELETS[self.wavelet], u)]

    def _evaluate_wavelets(self, mother_wavelet: Callable[[Tensor], Tensor], u: Tensor) -> Iterator[Tensor]:
        """Yield each dilated and shifted copy of `mother_wavelet` at the normalized input `u`."""
        for level in range(self.levels):
            dilated = u * 2 ** (level + 1)
            for interval in range(2**level):
                yield mother_wavelet(dilated - (2 * interval + 1)) * 2 ** (level / 2)


def _evaluate_haar(u: Tensor) -> Tensor:
    return ((u >= -1) & (u < 0)).to(u.dtype) - ((u >= 0) & (u < 1)).to(u.dtype)
