"""Sparsity and smoothness penalties. They depend on the edge functions' values, so they are equal in every basis."""

import torch
from torch import Tensor, nn

from kanzoo.errors import KanzooError, check_number
from kanzoo.layers.base import BasisModule
from kanzoo.layers.least_squares import evaluate_basis_features
from kanzoo.tools.hooks import ModelInputs, collect_layer_inputs, find_function_layers

# Makes the L1 and entropy penalties differentiable where a standard deviation is zero.
_STD_EPSILON = 1e-5
# Roughness is measured on at least this many intervals, with this many points in each.
MIN_INTERVAL_COUNT = 32
_POINTS_PER_INTERVAL = 4


class QuadraticForm:
    """The quadratic form `|factor @ c|^2` in the coefficients `c` of each edge function.

    It is evaluated from the factor, because `factor.mT @ factor` has the squared condition number.

    Args:
        factor: One matrix per input, `(inputs, rows, basis features)`, with any number of rows.
        strength: The multiplier in the loss. The attribute may be replaced by a tensor per input or per function.
    """

    def __init__(self, factor: Tensor, strength: float = 1.0) -> None:
        self.factor = torch.linalg.qr(factor, mode="r").R
        self.matrices = self.factor.mT @ self.factor
        self.strength = factor.new_tensor(strength)

    def __call__(self, layer: BasisModule) -> Tensor:
        """Return the value for each edge function, `(functions, inputs)`, not multiplied by `strength`."""
        return (self.factor @ layer.get_coefficients().permute(2, 1, 0).to(self.factor)).square().sum(1).T


class Penalty:
    """A differentiable regularization term on a model's edge functions, to add to any loss.

    `Penalty(model, inputs, l1=1e-3)()` returns its current value.

    Args:
        model: A module whose KAN layers have a registered basis.
        inputs: A batch for `model`, or a dict of its keyword arguments. Each edge function is measured on the values
            that its layer receives for this batch. `refresh` collects them again.
        l1: The strength of the penalty on the sum of the edge functions' standard deviations.
        entropy: The strength of the penalty on the entropy of those standard deviations, normalized in each layer.
        smoothness: The strength of the penalty on the mean squared second derivative of each edge function, with the
            range of its input scaled to length 1.
    """

    def __init__(
        self, model: nn.Module, inputs: ModelInputs, *, l1: float = 0.0, entropy: float = 0.0, smoothness: float = 0.0
    ) -> None:
        for name, strength in (("l1", l1), ("entropy", entropy), ("smoothness", smoothness)):
            if strength != 0:
                check_number(name, strength, 0)
        self.model = model
        self.l1 = l1
        self.entropy = entropy
        self.smoothness = smoothness
        # The variances of each layer's edge functions, for the L1 and entropy penalties.
        self.variance_forms: dict[BasisModule, QuadraticForm] = {}
        # Terms that are added to the penalty directly, such as the roughness.
        self.quadratic_terms: list[tuple[BasisModule, QuadraticForm]] = []
        # A layer's edge functions are divided by its scale before they are measured. The default is 1.
        self.output_scales: dict[nn.Module, float] = {}
        self.refresh(inputs)

    def refresh(self, inputs: ModelInputs) -> None:
        """Collect the inputs of each layer again, for example after the weights have changed.

        Args:
            inputs: A batch for the model, or a dict of its keyword arguments.
        """
        if not (self.l1 or self.entropy or self.smoothness):
            return
        layers = find_function_layers(self.model)
        self.quadratic_terms = []
        for name, samples in collect_layer_inputs(self.model, inputs).items():
            layer = layers[name]
            if not layer.is_linear_in_parameters:
                raise KanzooError(
                    f"Penalties require edge functions that are linear in their weights, and basis="
                    f"{layer.basis_name!r} is not."
                )
            samples = samples.double()
            output_scale = self.output_scales.get(layer, 1.0)
            if self.l1 or self.entropy:
                features = evaluate_basis_features(layer.basis, layer.knots, samples)
                centered_features = features - features.mean(1, keepdim=True)
                self.variance_forms[layer] = QuadraticForm(centered_features / (len(samples) ** 0.5 * output_scale))
            if self.smoothness:
                roughness_matrix = compute_roughness_matrix(layer, *samples.aminmax(dim=0))
                self.quadratic_terms.append((layer, QuadraticForm(roughness_matrix / output_scale, self.smoothness)))

    def __call__(self) -> Tensor:
        """Evaluate the penalty at the model's current weights.

        Returns:
            A scalar tensor that is differentiable with respect to the weights.
        """
        total = next(self.model.parameters()).new_zeros(())
        for layer, form in self.quadratic_terms:
            total = total + (form.strength * form(layer)).sum()
        for layer, form in self.variance_forms.items():
            total = total + self._compute_sparsity_penalty(form(layer))
        return total

    def compute_curvatures(self) -> dict[BasisModule, Tensor]:
        """Compute a quadratic upper bound on the penalty around the current coefficients.

        Returns:
            For each layer, the bound's matrices, broadcastable to `(functions, inputs, features, features)`.
        """
        curvatures: dict[BasisModule, Tensor] = {}
        for layer, form in self.quadratic_terms:
            curvatures[layer] = curvatures.get(layer, 0) + form.strength[..., None, None] * form.matrices
        for layer, form in self.variance_forms.items():
            with torch.enable_grad():
                variances = form(layer).detach().requires_grad_()
                (gradient,) = torch.autograd.grad(self._compute_sparsity_penalty(variances), variances)
            curvatures[layer] = curvatures.get(layer, 0) + gradient.clamp(min=0)[..., None, None] * form.matrices
        return curvatures

    def _compute_sparsity_penalty(self, variances: Tensor) -> Tensor:
        stds = (variances.clamp(min=0) + _STD_EPSILON**2).sqrt()
        fractions = stds / stds.sum()
        return self.l1 * stds.sum() - self.entropy * (fractions * fractions.log()).sum()


def compute_roughness_matrix(layer: BasisModule, low: Tensor, high: Tensor, order: int = 2) -> Tensor:
    """Return a matrix `R` per input, such that `|R @ c|^2` is the mean squared `order`-th derivative.

    `c` holds the coefficients of an edge function. The range from `low` to `high`, both `(inputs,)`, is scaled to
    length 1. The result is `(inputs, points, basis features)`.
    """
    interval_count = max(getattr(layer.basis, "grid_size", layer.basis.size), MIN_INTERVAL_COUNT)
    fractions = torch.linspace(0, 1, _POINTS_PER_INTERVAL * interval_count + 1, dtype=low.dtype, device=low.device)
    derivatives = evaluate_basis_features(layer.basis, layer.knots, torch.lerp(low, high, fractions[:, None]))
    # Finite differences with a step of one interval, because a spline has no derivatives beyond its degree.
    for _ in range(order):
        derivatives = (derivatives[:, _POINTS_PER_INTERVAL:] - derivatives[:, :-_POINTS_PER_INTERVAL]) * interval_count
    return derivatives / derivatives.shape[1] ** 0.5
