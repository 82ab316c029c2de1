"""Adapts or extends the grids of a model or a layer in place. If any layer cannot be changed, none is."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kanzoo.errors import KanzooError, check_number
from kanzoo.layers.base import BasisModule
from kanzoo.layers.float64 import get_float64_device, to_float64_device
from kanzoo.layers.grids import GridChange, has_spline_basis, plan_adaptation, plan_extension
from kanzoo.models.base import KANPreTrainedModel
from kanzoo.tools.hooks import ModelInputs, collect_layer_inputs, find_function_layers


def adapt_grid(model: nn.Module, inputs: ModelInputs, *, evenness: float = 0.3, tolerance: float = 0.01) -> float:
    """Move the knots of every spline to the distribution of its inputs, and refit the coefficients, in place.

    `bspline` layers become `uneven_bspline` layers.

    Args:
        model: A model or a single layer. Its KAN layers must use `bspline` or `uneven_bspline`.
        inputs: A batch for the model's first argument, or a dict of its keyword arguments.
        evenness: Above 0 and at most 1. Near 0 the knots are the quantiles of the data, and at 1 they are evenly
            spaced over its range.
        tolerance: The limit on the relative RMS change of the functions of one input. If the new knots exceed it,
            that input's knots move a shorter distance.

    Returns:
        The largest relative RMS change of the functions of any input of any layer.
    """
    # `check_number` excludes its bounds, and 1 is valid.
    check_number("evenness", evenness, 0, 1 + 1e-9)
    check_number("tolerance", tolerance, 0)
    plan_change = partial(plan_adaptation, evenness=evenness, tolerance=tolerance)
    return change_grids(model, inputs, needs_knots=True, plan_change=plan_change)


def extend_grid(model: nn.Module, inputs: ModelInputs, **options: Any) -> float:
    """Give every KAN layer a larger basis, and refit the coefficients, in place.

    A spline keeps its knots and gains more where the inputs are dense, so `bspline` layers become `uneven_bspline`
    layers. Parameters whose shape changes are replaced, so create the optimizer again afterwards.

    Args:
        model: A model or a single layer.
        inputs: A batch for the model's first argument, or a dict of its keyword arguments.
        **options: The basis options to increase, such as `grid_size=20`, `degree=5` or `levels=4`.

    Returns:
        The largest relative RMS change of the functions of any input of any layer.
    """
    if not options or options.keys() & {"base", "grid_range", "wavelet"}:
        raise KanzooError("extend_grid takes options that enlarge a basis, such as grid_size=20, degree=5 or levels=4.")
    return change_grids(model, inputs, needs_knots=False, plan_change=partial(plan_extension, changes=options))


def get_size_option(model: nn.Module, needs_knots: bool = False) -> tuple[str, int]:
    """Return the name and the current value of the option that sets the size of the model's basis."""
    first_layer = next(iter(_find_grid_layers(model, needs_knots).values()))
    options = first_layer.get_options()
    for name in ("grid_size", "degree", "levels"):
        if name in options:
            return name, options[name]
    raise KanzooError("The basis has no grid_size, degree or levels to extend.")


@torch.no_grad()
def copy_grids(source: nn.Module, target: nn.Module) -> None:
    """Copy the basis, knots and coefficients of each layer of `source` whose basis differs in `target`.

    `source` is a copy of `target` to which grid changes have been applied.
    """
    for name, layer in source.named_modules():
        if not (isinstance(layer, BasisModule) and layer.is_linear_in_parameters):
            continue
        target_layer = target.get_submodule(name)
        assert isinstance(target_layer, BasisModule)
        if (target_layer.basis_name, target_layer.basis) != (layer.basis_name, layer.basis):
            options = layer.basis.get_options()
            coefficients = layer.get_coefficients()
            GridChange(target_layer, layer.basis_name, options, layer.knots, coefficients, torch.zeros(1)).apply()
    _update_configs(target)


@torch.no_grad()
def change_grids(
    model: nn.Module, inputs: ModelInputs, needs_knots: bool, plan_change: Callable[[BasisModule, Tensor], GridChange]
) -> float:
    """Call `plan_change(layer, samples)` for every layer, then apply all the changes and return the largest error."""
    layers = _find_grid_layers(model, needs_knots)
    changes = []
    for name, samples in collect_layer_inputs(model, inputs).items():
        change = plan_change(to_float64_device(layers[name]), samples.to(get_float64_device(samples.device)))
        changes.append(replace(change, layer=layers[name]))
    for change in changes:
        change.apply()
    _update_configs(model)
    return max(change.errors.max().item() for change in changes)


def _find_grid_layers(model: nn.Module, needs_knots: bool) -> dict[str, BasisModule]:
    """Return the KAN layers by name, after checking that each has a `Basis`, and with `needs_knots`, a spline."""
    layers = {}
    for name, layer in find_function_layers(model).items():
        if not layer.is_linear_in_parameters or (needs_knots and not has_spline_basis(layer)):
            raise KanzooError(f"The {layer.basis_name} basis has no grid to change. Use basis='bspline'.")
        assert isinstance(layer, BasisModule)
        layers[name] = layer
    return layers


def _update_configs(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, KANPreTrainedModel):
            module.update_config_from_layers()
