"""The Fourier series."""

import math

import torch
from torch import Tensor

from kanzoo.bases.contract import GridBasis, ValuesAndDerivatives
from kanzoo.bases.registry import register_basis


def compute_harmonics(angle: Tensor, harmonic_count: int, amplitude: float = 1.0) -> list[tuple[Tensor, Tensor]]:
    """Return `amplitude * cos(k * angle)` and `amplitude * sin(k * angle)` for `k` from 1 to `harmonic_count`."""
    cosine, sine = torch.cos(angle), torch.sin(angle)
    pairs = [(cosine, sine) if amplitude == 1 else (amplitude * cosine, amplitude * sine)]
    # Use the angle addition formulas, because a multiplication costs far less than a sine.
    for _ in range(harmonic_count - 1):
        previous_cosine, previous_sine = pairs[-1]
        next_cosine = torch.addcmul(previous_cosine * cosine, previous_sine, sine, value=-1)
        pairs.append((next_cosine, torch.addcmul(previous_sine * cosine, previous_cosine, sine)))
    return pairs[:harmonic_count]


@register_basis("fourier")
class Fourier(GridBasis):
    """A cosine and a sine for each of `grid_size` harmonics. `grid_range` is one period."""

    grid_size: int = 3
    grid_range: tuple[float, float] = (-math.pi, math.pi)

    @property
    def size(self) -> int:
        return 2 * self.grid_size

    @property
    def _fundamental_frequency(self) -> float:
        return 2 * math.pi / (self.grid_range[1] - self.grid_range[0])

    def functions(self, x: Tensor) -> list[Tensor]:
        angle = (x - sum(self.grid_range) / 2) * self._fundamental_frequency
        return [value for pair in compute_harmonics(angle, self.grid_size) for value in pair]

    def with_slopes(self, x: Tensor) -> ValuesAndDerivatives:
        values = self.functions(x)
        derivatives = []
        for k in range(self.grid_size):
            frequency = (k + 1) * self._fundamental_frequency
            cosine, sine = values[2 * k], values[2 * k + 1]
            derivatives += [-frequency * sine, frequency * cosine]
        return values, derivatives
