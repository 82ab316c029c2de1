"""The definition of a differential equation with its domain and conditions, and the sampling of collocation points."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.quasirandom import SobolEngine

from kanzoo.errors import KanzooError, check_choice, check_number

# A function whose parameter names select its arguments from the coordinates, the fields, the unknowns and a
# condition's data. Each argument is a `(points,)` tensor. It returns such a tensor or a scalar, or a tuple of them.
type Formula = Callable[..., Tensor | float | Sequence[Tensor | float]]
# Faces of the bounding box: a coordinate's name, and the value or values at which it is fixed.
type Faces = Mapping[str, float | Sequence[float]]
# A function from a `(points,)` parameter in [0, 1] to one value or tensor per coordinate.
type ParametricCurve = Callable[[Tensor], Sequence[Tensor | float]]

_MIN_CONDITION_POINT_COUNT = 8
# With `Problem.inside`, rejection sampling draws this many candidates per interior point.
_OVERSAMPLING_FACTOR = 64


def d(values: Tensor, *coordinates: Tensor) -> Tensor:
    """Compute a partial derivative inside a formula: `d(u, x, x)` is the second derivative of `u` with respect to `x`.

    Args:
        values: A field or an expression of fields and coordinates, of shape `(points,)`.
        *coordinates: The coordinates to differentiate by, in order. Each is an argument of the formula, of shape
            `(points,)`.

    Returns:
        The derivative at each point, of shape `(points,)`. It can be differentiated again.
    """
    for coordinate in coordinates:
        if not values.requires_grad:
            return torch.zeros_like(coordinate)
        (values,) = torch.autograd.grad(values.sum(), coordinate, create_graph=True, materialize_grads=True)
    return values


@dataclass
class Condition:
    """A boundary condition, an initial condition or a set of measurements, enforced as a penalty.

    Args:
        residual: A formula, as in `Problem`, that should be zero at `where`.
        where: Faces of the bounding box, as in `{"t": 0}` or `{"x": [-1, 1]}`; a function from a parameter in [0, 1]
            to the coordinates of a curve; or an array of shape `(points, coordinates)`. The default is the whole
            boundary of the box.
        weight: The multiplier of the mean squared residual in the loss.
        data: For an array `where`, named values of shape `(points,)`, such as measurements. `residual` receives
            them by name.
    """

    residual: Formula
    where: Faces | ParametricCurve | ArrayLike | None = None
    weight: float = 1.0
    data: Mapping[str, ArrayLike] = field(default_factory=dict)


@dataclass
class Load:
    """An external load in the energy form. The integral of its work is subtracted from the energy.

    Args:
        work: A formula, as in `Problem`, for the work per unit area of the faces.
        where: The faces of the bounding box on which the load acts, as in `{"x": 1}`.
    """

    work: Formula
    where: Faces


@dataclass
class LossTerm:
    """`scale` times the sum of `formula`, or of its square, over `points`, which is `(points, coordinates)`."""

    formula: Formula
    points: Tensor
    scale: float
    is_squared: bool
    data: dict[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, rows: slice) -> "LossTerm":
        data = {name: values[rows] for name, values in self.data.items()}
        return LossTerm(self.formula, self.points[rows], self.scale, self.is_squared, data)


@dataclass
class Problem:
    """A differential equation with its domain and conditions. Exactly one of `residual` and `energy` is required.

    A formula is a function whose parameter names select its arguments from the coordinates, the fields and the
    unknowns, as in `lambda u, x, t: d(u, t) - d(u, x, x)`. Each argument and each result has shape `(points,)`.

    Args:
        domain: The bounding box: each coordinate's name and its range `(low, high)`.
        residual: The strong form: a formula that should be zero in the domain. For a system it returns a tuple.
        conditions: The `Condition` objects and, with `energy`, the `Load` objects.
        energy: The energy (Ritz) form: a formula for the density whose integral over the domain is minimized.
        fields: The names of the unknown functions.
        unknowns: The names and initial values of unknown coefficients, which are fitted with the fields.
        inside: A formula of the coordinates that is true for the points of the box that belong to the domain.
        solution: A formula of the coordinates for the exact solution, if it is known. It is used for metrics and
            plots, never for training.
    """

    domain: Mapping[str, tuple[float, float]]
    residual: Formula | None = None
    conditions: Sequence[Condition | Load] = ()
    energy: Formula | None = None
    fields: Sequence[str] = ("u",)
    unknowns: Mapping[str, float] = field(default_factory=dict)
    inside: Formula | None = None
    solution: Formula | None = None

    def __post_init__(self) -> None:
        if (self.residual is None) == (self.energy is None):
            raise KanzooError("A Problem requires exactly one of `residual` and `energy`.")
        if self.energy is None and any(isinstance(condition, Load) for condition in self.conditions):
            raise KanzooError("A Load requires a Problem with `energy`. With `residual`, use a Condition instead.")
        names = [*self.domain, *self.fields, *self.unknowns]
        if len(set(names)) < len(names) or not self.domain or not self.fields:
            raise KanzooError(
                "`domain` and `fields` must not be empty, and the names of the coordinates, fields and unknowns must "
                f"be unique, but they are {names}."
            )
        for name, (low, high) in self.domain.items():
            check_number(f"The start of {name}", low)
            check_number(f"The end of {name}", high, low)

    def create_loss_terms(self, point_count: int, seed: int) -> list[LossTerm]:
        """Sample the collocation points.

        Args:
            point_count: The number of interior points. A condition on faces or on a curve gets a quarter as many.
            seed: The seed of the scrambled Sobol sequence.

        Returns:
            The interior loss term, followed by one term per condition.
        """
        points, volume = self._sample_interior(point_count, seed)
        if self.energy is not None:
            terms = [LossTerm(self.energy, points, volume / point_count, is_squared=False)]
        else:
            assert self.residual is not None
            terms = [LossTerm(self.residual, points, 1 / point_count, is_squared=True)]
        condition_point_count = max(_MIN_CONDITION_POINT_COUNT, point_count // 4)
        for condition in self.conditions:
            points, area = self._sample_condition_points(condition.where, condition_point_count, seed)
            if isinstance(condition, Load):
                terms.append(LossTerm(condition.work, points, -area / len(points), is_squared=False))
                continue
            check_number("Condition.weight", condition.weight, 0)
            data = {
                name: torch.as_tensor(values, dtype=torch.float64).flatten() for name, values in condition.data.items()
            }
            if any(len(values) != len(points) for values in data.values()):
                raise KanzooError(f"Each entry of Condition.data must have {len(points)} values, one per point.")
            scale = condition.weight / len(points)
            terms.append(LossTerm(condition.residual, points, scale, is_squared=True, data=data))
        return terms

    def contains_points(self, points: Tensor) -> Tensor:
        """Test which points of the bounding box belong to the domain.

        Args:
            points: Coordinates of shape `(points, coordinates)`.

        Returns:
            A boolean tensor of shape `(points,)`.
        """
        if self.inside is None:
            return torch.ones(len(points), dtype=torch.bool)
        return self.evaluate_at_points(self.inside, points)[0] > 0

    def evaluate_at_points(self, formula: Formula, points: Tensor) -> list[Tensor]:
        """Evaluate a formula that depends only on the coordinates.

        Args:
            formula: The formula, such as `solution`.
            points: Coordinates of shape `(points, coordinates)`.

        Returns:
            The components of the result, each of shape `(points,)`.
        """
        return evaluate_formula(formula, dict(zip(self.domain, points.T, strict=True)), points)

    def _sample_box(self, point_count: int, seed: int) -> Tensor:
        low, high = torch.tensor(list(self.domain.values()), dtype=torch.float64).T
        unit_points = SobolEngine(len(low), scramble=True, seed=seed).draw(point_count, dtype=torch.float64)
        return torch.lerp(low, high, unit_points)

    def _sample_interior(self, point_count: int, seed: int) -> tuple[Tensor, float]:
        """Return Sobol points in the domain, by rejection sampling, and an estimate of the domain's volume."""
        candidate_count = point_count if self.inside is None else point_count * _OVERSAMPLING_FACTOR
        candidates = self._sample_box(candidate_count, seed)
        accepted_indices = self.contains_points(candidates).nonzero()[:point_count, 0]
        if len(accepted_indices) < point_count:
            raise KanzooError(
                f"`inside` is true on less than 1/{_OVERSAMPLING_FACTOR} of the bounding box: make `domain` smaller."
            )
        box_volume = math.prod(high - low for low, high in self.domain.values())
        used_candidate_count = int(accepted_indices[-1]) + 1
        return candidates[accepted_indices], box_volume * point_count / used_candidate_count

    def _sample_condition_points(
        self, where: Faces | ParametricCurve | ArrayLike | None, point_count: int, seed: int
    ) -> tuple[Tensor, float]:
        """Return the points of a condition, and the area of its faces, which is NaN for a curve or an array."""
        if callable(where):
            coordinates = map(torch.as_tensor, where(torch.linspace(0, 1, point_count).double()))
            where = torch.stack(torch.broadcast_tensors(*coordinates), 1)
        if where is None or isinstance(where, Mapping):
            return self._sample_faces(cast(Faces, where or self.domain), point_count, seed)
        points = torch.as_tensor(where, dtype=torch.float64)
        if points.shape[1:] != (len(self.domain),) or not len(points) or not points.isfinite().all():
            raise KanzooError(
                f"The points of Condition.where must be finite and have shape (points, {len(self.domain)}), with at "
                "least one point."
            )
        return points, math.nan

    def _sample_faces(self, where: Faces, point_count: int, seed: int) -> tuple[Tensor, float]:
        """Return points on the faces that lie in the domain, and an estimate of the area that they cover."""
        coordinate_names = list(self.domain)
        faces = [
            (name, value)
            for name, values in where.items()
            for value in torch.tensor(values, dtype=torch.float64).flatten().tolist()
        ]
        points_by_face = []
        total_area = 0.0
        for fixed_name, fixed_value in faces:
            check_choice("coordinate", fixed_name, coordinate_names)
            candidates = self._sample_box(math.ceil(point_count / len(faces)), seed)
            candidates[:, coordinate_names.index(fixed_name)] = fixed_value
            points = candidates[self.contains_points(candidates)]
            points_by_face.append(points)
            face_area = math.prod(high - low for name, (low, high) in self.domain.items() if name != fixed_name)
            total_area += face_area * len(points) / len(candidates)
        if not total_area:
            raise KanzooError(f"The faces {where} do not intersect the domain.")
        return torch.cat(points_by_face), total_area


def evaluate_formula(formula: Formula, variables: dict[str, Tensor], points: Tensor) -> list[Tensor]:
    """Call `formula` with the `variables` that its parameters name, and return its components, each `(points,)`."""
    argument_names = [
        name
        for name, parameter in inspect.signature(formula).parameters.items()
        if parameter.default is parameter.empty or name in variables
    ]
    for name in argument_names:
        check_choice("formula argument", name, variables)
    result = formula(**{name: variables[name] for name in argument_names})
    raw_components = result if isinstance(result, tuple | list) else [result]
    components = [torch.as_tensor(component).to(points) for component in raw_components]
    for component in components:
        if component.shape not in ((), (len(points),)):
            raise KanzooError(
                f"A formula must return one value for each point, shape ({len(points)},), or a tuple of such tensors, "
                f"but it returned shape {tuple(component.shape)}."
            )
    return [component.expand(len(points)) for component in components]
