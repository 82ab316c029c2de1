"""The regression or classification loss of a model and its Gauss-Newton matrix, computed in slices of rows."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kanzoo.layers.base import BasisModule
from kanzoo.science.jacobian import (
    FORWARD_NUMEL_PER_ROW,
    RowJacobian,
    compute_gram_matrix,
    find_free_indices,
    get_trainable_parameters,
    iterate_row_slices,
)
from kanzoo.science.levenberg_marquardt import NormalEquations, Objective, flatten_tensors
from kanzoo.science.penalties import Penalty
from kanzoo.tools.hooks import MAX_SAMPLE_COUNT


class DataObjective(Objective):
    """The sum of a data loss and `penalty`.

    For floating-point `y`, `(rows, outputs)`, the data loss is the mean squared error divided by the variance of `y`.
    For class indices `y`, `(rows,)`, it is twice the mean cross-entropy.
    """

    def __init__(self, model: nn.Module, x: Tensor, y: Tensor, penalty: Penalty) -> None:
        self.model = model
        self.x = x
        self.y = y
        self.penalty = penalty
        self.parameters = get_trainable_parameters(model)
        self.free_indices = find_free_indices(model)
        self.parameter_count = sum(parameter.numel() for parameter in self.parameters)
        self.is_regression = y.is_floating_point()
        self.target_scale = compute_pooled_std(y) if self.is_regression else 1.0

    def refresh_penalty(self) -> None:
        self.penalty.refresh(self.x[:: len(self.x) // MAX_SAMPLE_COUNT + 1])

    def compute_batch_loss(self, rows: slice | Tensor) -> Tensor:
        """Return the contribution of `rows` to the data loss."""
        return self._compute_output_loss(self.model(self.x[rows]), self.y[rows])

    def compute_data_loss(self, backward: bool = False) -> float:
        """Return the loss without the penalty. If `backward` is true, also accumulate its gradient."""
        total_loss = 0.0
        with torch.set_grad_enabled(backward):
            for rows in iterate_row_slices(len(self.x), FORWARD_NUMEL_PER_ROW):
                batch_loss = self.compute_batch_loss(rows)
                if backward:
                    batch_loss.backward()
                total_loss += batch_loss.item()
        return total_loss

    def compute_loss(self, backward: bool = False) -> float:
        with torch.set_grad_enabled(backward):
            penalty = self.penalty()
            if penalty.requires_grad:
                penalty.backward()
        return self.compute_data_loss(backward) + penalty.item()

    def compute_normal_equations(self) -> NormalEquations:
        return self._add_penalty(*self.compute_data_equations())

    def compute_data_equations(self) -> NormalEquations:
        """Return the normal equations without the penalty."""
        loss = 0.0
        gradient, hessian = self.x.new_zeros(()), self.x.new_zeros(())
        for rows in iterate_row_slices(len(self.x), self.parameter_count):
            jacobian = RowJacobian(self.model, self.x[rows])
            output = jacobian.output.detach()
            loss += self._compute_output_loss(output, self.y[rows]).item()
            for hessian_factor, residual in self._iterate_hessian_factors(output, self.y[rows]):
                jacobian_block = jacobian.compute_vjp(hessian_factor)
                if len(self.free_indices) != self.parameter_count:
                    jacobian_block = jacobian_block[:, self.free_indices]
                gradient = gradient + residual @ jacobian_block
                hessian = hessian + compute_gram_matrix(jacobian_block)
        return loss, gradient / self.y.numel(), hessian / self.y.numel()

    def get_parameter_indices(self, layer: BasisModule) -> Tensor:
        """Return each coefficient's index into `free_indices`, or -1 if it is fixed.

        The shape is `(functions, inputs, basis features)`.
        """
        indices = torch.full((self.parameter_count,), -1, device=self.free_indices.device)
        indices[self.free_indices] = torch.arange(len(self.free_indices), device=indices.device)
        chunks = indices.split([parameter.numel() for parameter in self.parameters])
        indices_by_parameter = dict(zip(self.parameters, chunks, strict=True))
        weight = next(layer.parameters())
        shape = layer.get_coefficients().shape
        return indices_by_parameter.get(weight, indices.new_full(shape, -1)).view(shape).mT

    def _add_penalty(self, loss: float, gradient: Tensor, hessian: Tensor) -> NormalEquations:
        with torch.enable_grad():
            penalty = self.penalty()
        if not penalty.requires_grad:
            return loss + penalty.item(), gradient, hessian
        penalty_gradient = flatten_tensors(torch.autograd.grad(penalty, self.parameters, materialize_grads=True))
        # The extra row and column receive the entries of fixed coefficients, whose index is -1.
        padded_hessian = F.pad(hessian, (0, 1, 0, 1))
        for layer, curvature in self.penalty.compute_curvatures().items():
            indices = self.get_parameter_indices(layer)
            padded_hessian[indices[..., None], indices[..., None, :]] += curvature
        return loss + penalty.item(), gradient + penalty_gradient[self.free_indices] / 2, padded_hessian[:-1, :-1]

    def _compute_output_loss(self, output: Tensor, y: Tensor) -> Tensor:
        if self.is_regression:
            return (output - y).square().sum() / (self.target_scale**2 * self.y.numel())
        return F.cross_entropy(to_class_logits(output), y, reduction="sum") * (2 / len(self.y))

    def _iterate_hessian_factors(self, output: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pairs of a factor, `(rows, outputs)`, and its residual, `(rows,)`.

        For each row, the outer products of the factors sum to the Hessian of the loss with respect to the outputs.
        """
        unit_vectors = torch.eye(output.shape[1], dtype=output.dtype, device=output.device)
        if self.is_regression:
            for unit_vector, residual in zip(unit_vectors, (output - y).T, strict=True):
                yield (unit_vector / self.target_scale).expand_as(output), residual / self.target_scale
        elif output.shape[1] == 1:
            probability = output[:, 0].sigmoid()
            bernoulli_std = (probability * (1 - probability)).clamp(min=1e-12).sqrt()
            yield bernoulli_std[:, None], (probability - y) / bernoulli_std
        else:
            probabilities = output.softmax(1)
            for label, sqrt_probability in enumerate(probabilities.T.clamp(min=1e-12).sqrt()):
                factor = sqrt_probability[:, None] * (unit_vectors[label] - probabilities)
                yield factor, (y == label) / -sqrt_probability


def to_class_logits(output: Tensor) -> Tensor:
    """Return `(rows, classes)` logits. A single output column is the log-odds of the second of two classes."""
    return F.pad(output, (1, 0)) if output.shape[1] == 1 else output


def compute_pooled_std(y: Tensor) -> float:
    """Return the square root of the mean variance of the columns of `y`, or 1 if they are all constant."""
    return y.var(0, correction=0).mean().sqrt().item() or 1.0
