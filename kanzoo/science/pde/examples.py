"""Example problems with exact solutions."""

from math import pi

import numpy as np
import torch
from torch import Tensor, cos, exp, sin

from kanzoo.science.pde.problem import Condition, Load, Problem, d

POISSON = Problem(
    {"x": (-1, 1), "y": (-1, 1)},
    lambda u, x, y: (
        d(u, x, x) + d(u, y, y) + sin(pi * x) * (pi**2 * (1 + 4 * y**2) * sin(pi * y**2) - 2 * pi * cos(pi * y**2))
    ),
    [Condition(lambda u: u, weight=100)],
    solution=lambda x, y: sin(pi * x) * sin(pi * y**2),
)

# The heat equation with two Fourier modes. The second has 10 times the wavenumber, so it decays 100 times as fast.
_DIFFUSIVITY = 2 / (10 * pi) ** 2


def _compute_heat_solution(x: Tensor, t: Tensor) -> Tensor:
    def compute_mode(wavenumber: int, amplitude: float) -> Tensor:
        return amplitude * exp(-_DIFFUSIVITY * (wavenumber * pi) ** 2 * t) * sin(wavenumber * pi * x)

    return compute_mode(1, 1) + compute_mode(10, 0.5)


HEAT = Problem(
    {"x": (0, 1), "t": (0, 1)},
    lambda u, x, t: d(u, t) - _DIFFUSIVITY * d(u, x, x),
    [
        Condition(lambda u, x: u - sin(pi * x) - 0.5 * sin(10 * pi * x), {"t": 0}, weight=3),
        Condition(lambda u: u, {"x": [0, 1]}),
    ],
    solution=_compute_heat_solution,
)

_VISCOSITY = 0.01 / pi


def _compute_burgers_solution(x: Tensor, t: Tensor) -> Tensor:
    """Return the Cole-Hopf solution, a ratio of two integrals, by Gauss-Hermite quadrature."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite.hermgauss(120))
    phase = pi * (x[:, None] - (4 * _VISCOSITY * t[:, None]).sqrt() * nodes)
    return -(sin(phase) * torch.softmax(weights.log() - cos(phase) / (2 * pi * _VISCOSITY), dim=1)).sum(1)


BURGERS = Problem(
    {"x": (-1, 1), "t": (0, 1)},
    lambda u, x, t: d(u, t) + u * d(u, x) - _VISCOSITY * d(u, x, x),
    [Condition(lambda u, x: u + sin(pi * x), {"t": 0}, weight=10), Condition(lambda u: u, {"x": [-1, 1]}, weight=10)],
    solution=_compute_burgers_solution,
)

# Kirsch's problem: a quarter of a plate with a circular hole, in plane stress with a Young's modulus of 1, under a
# far-field tension of 1 along x.
_HOLE_RADIUS = 0.3
_POISSON_RATIO = 0.3


def _compute_strain_energy(u: Tensor, v: Tensor, x: Tensor, y: Tensor) -> Tensor:
    strain_xx = d(u, x)
    strain_yy = d(v, y)
    shear_strain = d(u, y) + d(v, x)
    normal_term = (strain_xx**2 + strain_yy**2 + 2 * _POISSON_RATIO * strain_xx * strain_yy) / (1 - _POISSON_RATIO**2)
    return normal_term / 2 + shear_strain**2 / (4 + 4 * _POISSON_RATIO)


def _compute_traction_work(u: Tensor, v: Tensor, x: Tensor, y: Tensor, normal_axis: str) -> Tensor:
    """Return the work of the infinite plate's exact traction on a face whose normal is along `normal_axis`."""
    angle = torch.atan2(y, x)
    squared_ratio = _HOLE_RADIUS**2 / (x**2 + y**2)
    fourth_harmonic = 1.5 * squared_ratio**2 - squared_ratio
    stress_xx = 1 - 1.5 * squared_ratio * cos(2 * angle) + fourth_harmonic * cos(4 * angle)
    stress_yy = -0.5 * squared_ratio * cos(2 * angle) - fourth_harmonic * cos(4 * angle)
    stress_xy = -0.5 * squared_ratio * sin(2 * angle) + fourth_harmonic * sin(4 * angle)
    if normal_axis == "x":
        return stress_xx * u + stress_xy * v
    return stress_xy * u + stress_yy * v


def _compute_plate_solution(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return Kirsch's displacements `(u, v)`."""
    angle = torch.atan2(y, x)
    ratio = _HOLE_RADIUS / torch.hypot(x, y)
    # Kolosov's constant for plane stress.
    kappa = (3 - _POISSON_RATIO) / (1 + _POISSON_RATIO)
    amplitude = _HOLE_RADIUS * (1 + _POISSON_RATIO) / 4
    third_harmonic = 2 * (ratio - ratio**3)
    u = (kappa + 1) * (1 / ratio + 2 * ratio) * cos(angle) + third_harmonic * cos(3 * angle)
    v = ((kappa - 3) / ratio + 2 * (1 - kappa) * ratio) * sin(angle) + third_harmonic * sin(3 * angle)
    return amplitude * u, amplitude * v


PLATE = Problem(
    {"x": (0, 1), "y": (0, 1)},
    energy=_compute_strain_energy,
    conditions=[
        Condition(lambda u: u, {"x": 0}, weight=100),
        Condition(lambda v: v, {"y": 0}, weight=100),
        Load(lambda u, v, x, y: _compute_traction_work(u, v, x, y, "x"), {"x": 1}),
        Load(lambda u, v, x, y: _compute_traction_work(u, v, x, y, "y"), {"y": 1}),
    ],
    fields=("u", "v"),
    inside=lambda x, y: x**2 + y**2 >= _HOLE_RADIUS**2,
    solution=_compute_plate_solution,
)


def _compute_inverse_solution(x: Tensor, t: Tensor) -> Tensor:
    return exp(-0.15 * pi**2 * t) * sin(pi * x) + 0.5 * exp(-0.6 * pi**2 * t) * sin(2 * pi * x)


# An inverse problem: recover the diffusivity, 0.15, from 40 temperature measurements, without an initial condition.
_SENSOR_POINTS = torch.rand(40, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
INVERSE = Problem(
    {"x": (0, 1), "t": (0, 1)},
    lambda u, x, t, diffusivity: d(u, t) - diffusivity * d(u, x, x),
    [
        Condition(
            lambda u, measured: u - measured,
            _SENSOR_POINTS,
            weight=10,
            data={"measured": _compute_inverse_solution(*_SENSOR_POINTS.T)},
        ),
        Condition(lambda u: u, {"x": [0, 1]}),
    ],
    unknowns={"diffusivity": 0.5},
    solution=_compute_inverse_solution,
)

EXAMPLES = {"poisson": POISSON, "heat": HEAT, "burgers": BURGERS, "plate": PLATE, "inverse": INVERSE}
"""The bundled problems by name: `poisson`, `heat`, `burgers`, `plate` and `inverse`."""
