"""Records a layer's basis in its `state_dict` and checks it on loading, since different bases can have equal shapes.

The record is stored in the dictionary's metadata, where torch stores module versions, so it adds no key.
"""

from typing import TYPE_CHECKING, Any, cast

from torch import Tensor

from kanzoo.errors import BasisMismatchError
from kanzoo.ops.splines import is_builtin_spline

if TYPE_CHECKING:
    from kanzoo.layers.base import BasisModule, FunctionLayer

UNIFORM_SPLINE = "bspline"
KNOT_SPLINE = "uneven_bspline"
_METADATA_KEY = "kanzoo_basis"


def register_basis_hooks(layer: "FunctionLayer") -> None:
    layer.register_state_dict_post_hook(_record_basis)
    layer.register_load_state_dict_pre_hook(_check_basis)


def _describe_basis(layer: "FunctionLayer") -> dict[str, Any]:
    description = {"basis": layer.basis_name, **layer.get_options()}
    # `KANActivation.init` is the base activation of a basis. For a rational function it only sets initial values.
    if layer.is_linear_in_parameters:
        description["base"] = cast("BasisModule", layer).basis.base
    return description


def _record_basis(layer: "FunctionLayer", state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, Any]) -> None:
    metadata[_METADATA_KEY] = _describe_basis(layer)


def _check_basis(
    layer: "FunctionLayer", state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """Raise `BasisMismatchError` if the saved basis differs from the layer's, and prepare to load knots and a mask."""
    keys = [f"{prefix}{name}" for name, _ in layer.named_parameters(recurse=False) if name != "bias"]
    if not any(key in state_dict for key in keys):
        return
    expected = _describe_basis(layer)
    saved = dict(metadata.get(_METADATA_KEY, expected))
    is_spline = layer.is_linear_in_parameters and is_builtin_spline(cast("BasisModule", layer).basis)
    saved_knots = state_dict.get(f"{prefix}knots") if is_spline else None
    if saved_knots is not None and saved["basis"] in (UNIFORM_SPLINE, KNOT_SPLINE):
        # Saved knots replace the grid, so the initial `grid_range` is irrelevant.
        grid_size = saved_knots.shape[-1] - 2 * saved["degree"] - 1
        saved |= {"basis": expected["basis"], "grid_range": expected["grid_range"], "grid_size": grid_size}
    elif saved["basis"] == UNIFORM_SPLINE and expected["basis"] == KNOT_SPLINE:
        # The initial knots are the uniform grid. With `strict=True`, torch reports that they are missing.
        saved["basis"] = KNOT_SPLINE
    if saved != expected:
        raise _create_mismatch_error(layer, prefix, saved, expected)
    if saved_knots is not None and layer.knots is None:
        _add_knots(cast("BasisModule", layer), len(saved_knots))
    if f"{prefix}mask" in state_dict:
        layer.create_mask()
    elif layer.mask is not None:
        # The saved layer was not pruned. `state_dict` is torch's copy of the caller's dictionary.
        state_dict[f"{prefix}mask"] = layer.mask.new_ones(layer.mask.shape)


def _create_mismatch_error(
    layer: "FunctionLayer", prefix: str, saved: dict[str, Any], expected: dict[str, Any]
) -> BasisMismatchError:
    if saved["basis"] != expected["basis"]:
        differing_names = ["basis"]
    else:
        differing_names = [name for name in saved if saved[name] != expected.get(name)]
    saved_text = ", ".join(f"{name}={saved.get(name)!r}" for name in differing_names)
    expected_text = ", ".join(f"{name}={expected.get(name)!r}" for name in differing_names)
    return BasisMismatchError(
        f"The state_dict has {saved_text} for {prefix[:-1] or 'this layer'}, but the {type(layer).__name__} has "
        f"{expected_text}. Build the layer with the saved options. To change them, call kanzoo.convert_basis "
        "after loading."
    )


def _add_knots(layer: "BasisModule", input_count: int) -> None:
    """Convert a `bspline` layer to an `uneven_bspline` layer with the same functions."""
    layer.set_basis(KNOT_SPLINE, layer.basis.get_options(), input_count, next(layer.parameters()))
    assert layer.knots is not None
    layer.knots.copy_(layer.knots.new_tensor(layer.basis.get_initial_knots()))
