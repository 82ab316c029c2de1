"""The loss of a `Problem` at its collocation points, and the Gauss-Newton matrix of that loss."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import torch
from torch import Tensor

from kanzoo.errors import KanzooError
from kanzoo.models.field import KANField
from kanzoo.science.jacobian import (
    FORWARD_NUMEL_PER_ROW,
    call_with_row_parameters,
    compute_gram_matrix,
    expand_parameters,
    find_free_indices,
    get_trainable_parameters,
    iterate_row_slices,
)
from kanzoo.science.levenberg_marquardt import NormalEquations, Objective
from kanzoo.science.pde.problem import LossTerm, Problem, evaluate_formula

_MAX_SLICE_NUMEL = 1 << 20


def slice_terms(terms: list[LossTerm], start: int, stop: int, total_count: int) -> list[LossTerm]:
    """Return each term restricted to the fraction from `start / total_count` to `stop / total_count` of its points."""
    return [term[len(term.points) * start // total_count : len(term.points) * stop // total_count] for term in terms]


class Collocation(Objective):
    """The sum of `terms` as a function of the parameters of `model`.

    In a distributed run, `terms` holds this process's points, and `all_reduce` sums a tensor over the processes.
    """

    def __init__(
        self,
        problem: Problem,
        model: KANField,
        terms: list[LossTerm],
        all_reduce: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> None:
        self.problem = problem
        self.model = model
        self.terms = terms
        self.all_reduce = all_reduce
        self.parameters = get_trainable_parameters(model)
        self.free_indices = find_free_indices(model)

    def iterate_losses(self) -> Iterator[Tensor]:
        """Yield the loss of each slice of this process's points."""
        for term in self._iterate_term_slices(FORWARD_NUMEL_PER_ROW):
            components = self._evaluate_term(term, self.model, self.model.unknowns)
            if term.is_squared:
                components = [component.square() for component in components]
            yield term.scale * cast(Tensor, sum(component.sum() for component in components))

    def compute_loss(self, backward: bool = False) -> float:
        total_loss = self.parameters[0].new_zeros(())
        with torch.enable_grad():
            for loss in self.iterate_losses():
                total_loss += loss.detach()
                if backward and loss.requires_grad:
                    loss.backward(inputs=self.parameters)
        if backward:
            for parameter in self.parameters:
                local_gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self.all_reduce(local_gradient)
        return self.all_reduce(total_loss).item()

    def check_initial_loss(self) -> None:
        if not math.isfinite(self.compute_loss()):
            raise KanzooError(
                "The loss is not finite at the start of training: a formula divides by zero or is evaluated outside "
                "its domain."
            )

    @torch.enable_grad()
    def compute_normal_equations(self) -> NormalEquations:
        if self.problem.energy is not None:
            raise KanzooError("Levenberg-Marquardt requires a sum of squares, and `energy` is not one: use lbfgs.")
        parameter_count = sum(parameter.numel() for parameter in self.parameters)
        # The Gram matrix of the augmented Jacobian [J r] contains J^T J, r^T J and the loss r^T r.
        gram_matrix = self.parameters[0].new_zeros(parameter_count + 1, parameter_count + 1)
        for term in self._iterate_term_slices(parameter_count):
            row_parameters = expand_parameters(self.model, len(term.points))
            compute_fields = partial(call_with_row_parameters, self.model, row_parameters)
            for residual in self._evaluate_term(term, compute_fields, row_parameters.get("unknowns")):
                if not residual.requires_grad:
                    raise KanzooError("A residual does not depend on the fields or the unknowns: check its arguments.")
                gradients = torch.autograd.grad(
                    residual.sum(), list(row_parameters.values()), retain_graph=True, materialize_grads=True
                )
                jacobian_blocks = [gradient.flatten(1) for gradient in gradients]
                augmented_jacobian = torch.cat([*jacobian_blocks, residual.detach()[:, None]], dim=1)
                gram_matrix += term.scale * compute_gram_matrix(augmented_jacobian)
        gram_matrix = self.all_reduce(gram_matrix)
        return gram_matrix[-1, -1].item(), gram_matrix[-1, :-1], gram_matrix[:-1, :-1]

    @torch.enable_grad()
    def compute_residuals(self, points: Tensor) -> list[Tensor]:
        """Return each component of `problem.residual` at `points`, as a `(points,)` tensor on the CPU."""
        assert self.problem.residual is not None
        term = LossTerm(self.problem.residual, points, scale=1, is_squared=True)
        return [residual.detach().cpu() for residual in self._evaluate_term(term, self.model, self.model.unknowns)]

    def _iterate_term_slices(self, numel_per_row: int) -> Iterator[LossTerm]:
        for term in self.terms:
            for rows in iterate_row_slices(len(term.points), numel_per_row, _MAX_SLICE_NUMEL):
                yield term[rows]

    def _evaluate_term(
        self, term: LossTerm, compute_fields: Callable[[Tensor], Tensor], unknowns: Tensor | None
    ) -> list[Tensor]:
        points = term.points.to(self.parameters[0])
        # Each coordinate is a separate leaf, so that `d` can differentiate with respect to it.
        coordinates = [column.clone().requires_grad_() for column in points.T]
        fields = compute_fields(torch.stack(coordinates, dim=1)).unbind(1)
        variables = dict(zip(self.problem.domain, coordinates, strict=True))
        variables.update(zip(self.problem.fields, fields, strict=True))
        if unknowns is not None:
            variables.update(zip(self.problem.unknowns, unknowns.expand(len(points), -1).unbind(1), strict=True))
        variables |= {name: values.to(points) for name, values in term.data.items()}
        return evaluate_formula(term.formula, variables, points)
