"""Selects each input's smoothing parameters by maximizing the marginal likelihood (MacKay; Wood and Fasiolo, 2017)."""

import math

import torch
from torch import Tensor, nn

from kanzoo.bases.wavelet import Wavelet
from kanzoo.layers.linear import KANLinear
from kanzoo.science.levenberg_marquardt import LevenbergMarquardt, NormalEquations, flatten_tensors
from kanzoo.science.objective import DataObjective
from kanzoo.science.penalties import Penalty, QuadraticForm, compute_roughness_matrix

# The bounds on a penalty strength, in units of `noise_variance / target_count`.
_MIN_STRENGTH = 1e-7
_MAX_STRENGTH = 1e7
# One update changes a penalty strength by at most this factor.
_MAX_STRENGTH_RATIO = 10
_MIN_NOISE_VARIANCE = 1e-12
_THRESHOLDING_ITERATIONS = 30


class EmpiricalBayesObjective(DataObjective):
    """A `DataObjective` with quadratic penalties whose strengths are estimated by the Fellner-Schall update.

    Each input of each layer has one strength for its linear term and one for its nonlinear terms.

    Args:
        model: The model to fit.
        x: The inputs, `(rows, inputs)`.
        y: The targets, `(rows, outputs)`, or class indices, `(rows,)`.
        layers: The layers of `model` to penalize.
        ridge: The weight of the nonlinear coefficients' squared norm, relative to their roughness.
        initial_strength: The initial strength of every penalty, in units of one target value's loss.
    """

    # Multiplies the strengths that maximize the marginal likelihood.
    strength_multiplier = 1.0

    def __init__(
        self, model: nn.Module, x: Tensor, y: Tensor, layers: list[KANLinear], ridge: float, initial_strength: float
    ) -> None:
        super().__init__(model, x, y, Penalty(model, x))
        for layer in layers:
            for form in _create_priors(layer, ridge, self.target_scale):
                form.strength = x.new_full((layer.in_features,), initial_strength / y.numel())
                self.penalty.quadratic_terms.append((layer, form))
        # Relative to the variance of `y`.
        self.noise_variance = 1.0
        # The effective degrees of freedom: the number of penalized coefficients that the data determine.
        self.effective_dof = 0.0
        self.optimizer = LevenbergMarquardt(self.parameters, damping=0.1)

    def restrict_to_linear(self, layer: KANLinear, input_mask: Tensor) -> None:
        """Freeze the nonlinear coefficients of the inputs in `input_mask`. Binary inputs do not need them."""
        if layer.basis.base is not None:
            frozen_indices = self.get_parameter_indices(layer)[:, input_mask, 1:].flatten()
            is_frozen = torch.isin(torch.arange(len(self.free_indices)), frozen_indices)
            self.free_indices = self.free_indices[~is_frozen]

    def compute_normal_equations(self) -> NormalEquations:
        # `_update_strengths` reuses the Hessian of the last step.
        loss, gradient, self.hessian = super().compute_normal_equations()
        return loss, gradient, self.hessian

    def run_iteration(self, step_count: int = 1, external_dof: float = 0.0) -> float:
        """Take `step_count` optimizer steps, update the strengths, and return the absolute change of `effective_dof`.

        `external_dof` is the effective degrees of freedom of the other components in backfitting.
        """
        for _ in range(step_count):
            self.optimizer.step(self)
        return self._update_strengths(external_dof)

    @torch.no_grad()
    def _update_strengths(self, external_dof: float) -> float:
        target_count = self.y.numel()
        jitter = 1e-12 * self.hessian.diagonal().mean() + 1e-300
        cholesky_factor, error_code = torch.linalg.cholesky_ex(self.hessian + jitter * torch.eye(len(self.hessian)))
        if error_code:
            return math.inf
        # Fixed coefficients have the index -1, which selects the extra row and column of zeros.
        covariance = nn.functional.pad(torch.cholesky_inverse(cholesky_factor), (0, 1, 0, 1))

        # For each penalty matrix S and each input: the rank of S minus strength * trace(covariance @ S).
        term_dofs = []
        for layer, form in self.penalty.quadratic_terms:
            indices = self.get_parameter_indices(layer)
            traces = (covariance[indices[..., None], indices[..., None, :]] * form.matrices).sum((0, 2, 3))
            penalized_counts = ((indices >= 0) & (form.matrices.diagonal(dim1=1, dim2=2) > 0)).sum((0, 2))
            term_dofs.append((penalized_counts - traces * form.strength).clamp(min=1e-9))
        previous_dof = self.effective_dof
        self.effective_dof = sum(dof.sum().item() for dof in term_dofs)
        if self.is_regression:
            self._update_noise_variance(residual_dof=target_count - self.effective_dof - external_dof - 1)

        min_strength = _MIN_STRENGTH * self.noise_variance / target_count
        max_strength = _MAX_STRENGTH * self.noise_variance / target_count
        for (layer, form), dof in zip(self.penalty.quadratic_terms, term_dofs, strict=True):
            squared_norms = form(layer).sum(0) + 1e-300
            strength = self.strength_multiplier * self.noise_variance / target_count * dof / squared_norms
            strength = strength.clamp(form.strength / _MAX_STRENGTH_RATIO, form.strength * _MAX_STRENGTH_RATIO)
            form.strength = strength.clamp(min_strength, max_strength)
        return abs(self.effective_dof - previous_dof)

    def _update_noise_variance(self, residual_dof: float) -> None:
        """Estimate `noise_variance` from the residuals, with `residual_dof` at least 10% of the target count."""
        target_count = self.y.numel()
        noise_variance = self.compute_data_loss() * target_count / max(residual_dof, target_count / 10)
        self.noise_variance = max(_MIN_NOISE_VARIANCE, noise_variance)


class LinearEmpiricalBayesObjective(EmpiricalBayesObjective):
    """An `EmpiricalBayesObjective` for a model that is linear in its free parameters.

    A regression loss is then exactly quadratic, so the rows are read once and the normal equations are cached.
    """

    # The free parameters at which `cached_equations` was computed.
    cached_parameters: Tensor | None = None
    cached_equations: NormalEquations

    def compute_data_equations(self) -> NormalEquations:
        if not self.is_regression:
            return super().compute_data_equations()
        free_parameters = flatten_tensors(self.parameters)[self.free_indices]
        if self.cached_parameters is None:
            self.cached_equations = super().compute_data_equations()
            self.cached_parameters = free_parameters
        cached_loss, cached_gradient, hessian = self.cached_equations
        step = free_parameters - self.cached_parameters
        gradient = cached_gradient + hessian @ step
        return max(0.0, cached_loss + ((cached_gradient + gradient) @ step).item()), gradient, hessian

    def compute_data_loss(self, backward: bool = False) -> float:
        return self.compute_data_equations()[0] if self.is_regression else super().compute_data_loss()

    @torch.no_grad()
    def threshold_wavelet_coefficients(self, layer: KANLinear) -> None:
        """Shrink the coefficients below Donoho and Johnstone's universal threshold to zero, by adaptive ridge."""
        target_count = self.y.numel()
        feature_count, wavelet_count = layer.basis.basis_feature_count, layer.basis.size
        is_wavelet_feature = torch.arange(feature_count) >= feature_count - wavelet_count
        for _ in range(_THRESHOLDING_ITERATIONS):
            # Under this penalty, a coefficient below `2 * sqrt(penalty_level)` converges to zero.
            penalty_level = self.noise_variance * math.log(wavelet_count) / 2
            epsilon = 1e-9 * self.noise_variance / target_count
            mean_squares = layer.get_coefficients().square().mean(0).T / self.target_scale**2 + epsilon
            weights = (penalty_level / target_count / mean_squares).sqrt() * is_wavelet_feature
            self.penalty.quadratic_terms = [(layer, QuadraticForm(torch.diag_embed(weights) / self.target_scale))]
            self.optimizer.step(self)
            if self.is_regression:
                nonzero_count = (mean_squares * target_count > penalty_level).sum().item()
                self._update_noise_variance(residual_dof=target_count - nonzero_count)


def _create_priors(layer: KANLinear, ridge: float, target_scale: float) -> list[QuadraticForm]:
    """Return the penalty on the base activation's coefficients, if there is one, and that on all other coefficients."""
    basis = layer.basis
    weight = layer.weight.detach()
    base_count = basis.basis_feature_count - basis.size
    identity = torch.eye(basis.basis_feature_count).to(weight).expand(layer.in_features, -1, -1)
    low, high = weight.new_tensor(getattr(basis, "grid_range", (-1.0, 1.0)))[:, None].expand(2, layer.in_features)
    is_nonlinear_feature = torch.arange(basis.basis_feature_count) >= base_count
    roughness_factor = compute_roughness_matrix(layer, low, high) * is_nonlinear_feature
    # Normalize to the Frobenius norm of a second-difference matrix, whose rows (1, -2, 1) have a squared norm of 6.
    roughness_factor = roughness_factor * (6 * basis.size / roughness_factor[0].square().sum().clamp(min=1e-30)).sqrt()
    if isinstance(basis, Wavelet):
        # Wavelets are meant for functions that are not smooth, so they get only a ridge penalty.
        roughness_factor = roughness_factor * 0
        ridge = 1.0
    factors = [identity[:, :1]] if base_count else []
    factors.append(torch.cat([roughness_factor, ridge**0.5 * identity[:, base_count:]], dim=1))
    return [QuadraticForm(factor / target_scale) for factor in factors]
