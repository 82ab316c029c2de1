"""Mother wavelets by name, with the formulas of Wav-KAN."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_MEXICAN_HAT_SCALE = 2 / (3**0.5 * math.pi**0.25)
# The Gaussian is below 1e-19 here. Clamping `u` to this limit prevents overflow and slow denormal numbers.
_GAUSSIAN_INPUT_LIMIT = 9.5
_SINC_SERIES_RADIUS = 0.25


@dataclass(frozen=True)
class ModulatedGaussian:
    """The function `carrier(u) * exp(-u^2 / 2)`, or only the Gaussian if `carrier` is `None`."""

    carrier: Callable[[Tensor], Tensor] | None = None

    def __call__(self, u: Tensor) -> Tensor:
        u = u.clamp(-_GAUSSIAN_INPUT_LIMIT, _GAUSSIAN_INPUT_LIMIT)
        envelope = torch.exp(u * u * -0.5)
        return envelope if self.carrier is None else self.carrier(u) * envelope


def evaluate_meyer(u: Tensor) -> Tensor:
    magnitude = u.abs().clamp(max=1)
    t = (2 * magnitude - 1).clamp(min=0)
    return torch.sin(math.pi * magnitude) * torch.cos(math.pi / 2 * t**4 * (35 + t * (-84 + t * (70 - 20 * t))))


def evaluate_shannon(u: Tensor) -> Tensor:
    """Return `sin(u) / u`. Near zero, use its Taylor series, because the quotient's derivatives lose all precision."""
    is_near_zero = u.abs() < _SINC_SERIES_RADIUS
    nonzero_u = torch.where(is_near_zero, 1, u)
    square = torch.where(is_near_zero, u, 0) ** 2
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72 * (1 - square / 110))))
    return torch.where(is_near_zero, series, torch.sin(nonzero_u) / nonzero_u)


GAUSSIAN = ModulatedGaussian()
GAUSSIAN_WAVELETS = {
    # Wav-KAN's sign, which is the opposite of the standard definition.
    "mexican_hat": ModulatedGaussian(lambda u: u * u * _MEXICAN_HAT_SCALE - _MEXICAN_HAT_SCALE),
    "morlet": ModulatedGaussian(lambda u: torch.cos(5 * u)),
    "dog": ModulatedGaussian(torch.neg),
}
WAVELETS: dict[str, Callable[[Tensor], Tensor]] = {
    **GAUSSIAN_WAVELETS,
    "meyer": evaluate_meyer,
    "shannon": evaluate_shannon,
}


def evaluate_edge(wavelet: str, x: Tensor, weight: Tensor, shift: Tensor, inverse_scale: Tensor) -> Tensor:
    """Evaluate Wav-KAN's edge function element-wise."""
    return weight * WAVELETS[wavelet]((x - shift) * inverse_scale)
