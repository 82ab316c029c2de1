"""The cosine series."""

import math

import torch
from torch import Tensor

from kanzoo.bases.contract import GridBasis
from kanzoo.bases.fourier import compute_harmonics
from kanzoo.bases.registry import register_basis


@register_basis("cosine")
class Cosine(GridBasis):
    """The first `grid_size` terms of `1, sqrt(2) cos(k pi u)`, with `u` from 0 to 1 over `grid_range`, then clamped."""

    grid_size: int = 7

    @property
    def size(self) -> int:
        return self.grid_size

    def functions(self, x: Tensor) -> list[Tensor]:
        angle = math.pi * self.normalize_input(x).clamp(0, 1)
        pairs = compute_harmonics(angle, self.grid_size - 1, amplitude=2**0.5)
        return [torch.ones_like(x), *(cosine for cosine, _ in pairs)]
