"""Finds a model's activation modules, with their formulas, widths and channel axes, from one forward pass."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kanzoo.bases.activations import ACTIVATION_NAMES, ACTIVATION_SETTINGS, get_activation
from kanzoo.errors import KanzooError
from kanzoo.layers.base import KANModule
from kanzoo.layers.replacements import copy_with_shared_tensors, find_replacements
from kanzoo.tools.hooks import call_model

TargetModules = str | type[nn.Module] | Sequence[str | type[nn.Module]]

# The Python modules that define activation classes, and the classes in them that are not element-wise functions.
_ACTIVATION_PACKAGES = ("torch.nn.modules.activation", "transformers.activations", "timm.layers.activations")
_EXCLUDED_CLASSES = (nn.GLU, nn.LogSoftmax, nn.MultiheadAttention, nn.Softmax, nn.Softmax2d, nn.Softmin)
# The torch functions that give their output a channel axis, and that axis.
_CHANNEL_AXES = {
    **dict.fromkeys(("linear", "addmm", "embedding"), -1),
    **dict.fromkeys(("batch_norm", "group_norm", "instance_norm"), 1),
    **{f"{name}{rank}d": -1 - rank for name in ("conv", "conv_transpose") for rank in (1, 2, 3)},
}
# As the last layer of a model, these keep its output in a range, which a learned function would leave.
_OUTPUT_ACTIVATIONS = ("hardsigmoid", "sigmoid", "softplus", "tanh")
_FORMULA_TOLERANCE = 2e-6


class ChannelLayout(NamedTuple):
    num_features: int
    channel_dim: int


@dataclass
class ActivationSite:
    """An activation module under one name.

    Attributes:
        formula: The `init` of a `KANActivation` that equals the module, or `None` if there is none.
        layouts: The distinct layouts of its inputs. It is empty if the module did not run.
        inplace: Whether it returned its input tensor.
        is_elementwise: Whether every call mapped one floating-point tensor to one of that shape, without a layer.
        is_last: Whether no layer ran after its first call.
    """

    formula: str | None
    layouts: list[ChannelLayout] = field(default_factory=list)
    inplace: bool = False
    is_elementwise: bool = True
    is_last: bool = False


class _LayerOutput(NamedTuple):
    shape: torch.Size
    axis: int
    stride: int


class _ChannelTracker(TorchFunctionMode):
    """Records the output of each linear layer, convolution and norm, to infer the channel axis of later tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[_LayerOutput] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if (axis := _CHANNEL_AXES.get(getattr(func, "__name__", ""))) is not None:
            self.record(output, axis)
        return output

    def record(self, output: Tensor, axis: int) -> None:
        self.outputs.append(_LayerOutput(output.shape, axis % output.ndim, output.stride(axis)))

    def infer_layout(self, x: Tensor) -> ChannelLayout:
        axis = self._find_channel_axis(x)
        return ChannelLayout(x.shape[axis], -1 if axis == x.ndim - 1 else axis)

    def _find_channel_axis(self, x: Tensor) -> int:
        for shape, source_axis, stride in reversed(self.outputs):
            # The output may have been permuted, which keeps its strides, or reshaped.
            if axes := [axis for axis in range(1, x.ndim) if x.shape[axis] == shape[source_axis]]:
                return max(axes, key=lambda axis: (x.stride(axis) == stride, axis == source_axis, axis))
            # Its channels may have been split or concatenated.
            if len(shape) == x.ndim and all(
                x.shape[axis] == shape[axis] for axis in range(x.ndim) if axis != source_axis
            ):
                return source_axis
        return 1 if x.ndim > 3 else x.ndim - 1


def find_activation_sites(
    model: nn.Module, target_modules: TargetModules | None, run_model: Callable[[nn.Module], object]
) -> dict[str, ActivationSite]:
    """Return the selected activations of `model` by name. `run_model(model)` must run one forward pass.

    A module that has several parents, or several names in one parent, is replaced by a copy under each name.
    """
    modules = _select_modules(model, target_modules)
    sites = {name: ActivationSite(_identify_formula(module)) for name, module in modules.items()}
    if target_modules is None:
        sites = {
            name: site
            for name, site in sites.items()
            if site.formula != "identity" and (site.formula is not None or _has_activation_type(modules[name]))
        }
    if not sites:
        raise KanzooError(
            f"This {type(model).__name__} has no activation module to convert, such as nn.ReLU or nn.GELU. Replace "
            "calls such as F.relu(x) by modules, or name a custom activation in target_modules."
        )
    _record_calls(model, sites, run_model)
    if target_modules is None:
        sites = {name: site for name, site in sites.items() if site.is_elementwise}
        hidden_sites = {
            name: site for name, site in sites.items() if not (site.is_last and site.formula in _OUTPUT_ACTIVATIONS)
        }
        return hidden_sites or sites
    for name, site in sites.items():
        if not site.is_elementwise:
            raise KanzooError(
                f"target_modules selects {name}, a {type(modules[name]).__name__}, which is not an element-wise "
                "activation. Select activation modules only."
            )
    return sites


def _select_modules(model: nn.Module, target_modules: TargetModules | None) -> dict[str, nn.Module]:
    """Return the modules that `target_modules` selects, or by default those without children, outside KAN layers."""
    excluded = {module for _, replacement in find_replacements(model) for module in replacement.modules()}
    excluded |= {module for layer in model.modules() if isinstance(layer, KANModule) for module in layer.modules()}
    modules = {
        f"{parent_name}.{name}".removeprefix("."): module
        for parent_name, parent in model.named_modules()
        # `named_children` would list a shared module once.
        for name, module in parent.named_modules(remove_duplicate=False)
        if name and "." not in name and module not in excluded
    }
    if target_modules is None:
        return {name: module for name, module in modules.items() if not any(True for _ in module.children())}
    selected: dict[str, nn.Module] = {}
    for target in [target_modules] if isinstance(target_modules, str | type) else target_modules:
        matches = {name: module for name, module in modules.items() if _matches_target(name, module, target)}
        if not matches:
            names = [name for name, module in modules.items() if _has_activation_type(module)][:3]
            hint = f" Its activations have names such as {', '.join(names)}." if names else ""
            raise KanzooError(f"The target_modules entry {target!r} matches no module of {type(model).__name__}.{hint}")
        selected |= matches
    return selected


def _matches_target(name: str, module: nn.Module, target: str | type[nn.Module]) -> bool:
    if isinstance(target, type):
        return isinstance(module, target)
    try:
        return f".{name}".endswith(f".{target}") or re.fullmatch(target, name) is not None
    except (re.error, TypeError) as error:
        raise KanzooError(
            f"The target_modules entry {target!r} is not a name, a regular expression or a class."
        ) from error


def _has_activation_type(module: nn.Module) -> bool:
    is_listed = any(cls.__module__.startswith(_ACTIVATION_PACKAGES) for cls in type(module).__mro__)
    return is_listed and not isinstance(module, _EXCLUDED_CLASSES)


@torch.no_grad()
def _identify_formula(module: nn.Module) -> str | None:
    """Return the name of the activation whose values are closest to those of `module`, if they agree to rounding."""
    if module.state_dict():
        return None
    magnitudes = torch.cat([torch.linspace(0, 8, 112), torch.logspace(1, 4, 16)]).float()
    x = torch.stack([magnitudes, -magnitudes])
    try:
        values = copy.deepcopy(module).eval()(x.clone())
    except Exception:  # A module of any class is tried, and one that rejects this input is not an activation.
        return None
    if not isinstance(values, Tensor) or values.shape != x.shape:
        return None
    names = [name for name in ACTIVATION_NAMES if name != "zero"]
    for name, setting in ACTIVATION_SETTINGS.items():
        if isinstance(value := getattr(module, setting, None), int | float):
            names.append(f"{name}({float(value)!r})")
    errors = {name: ((get_activation(name)(x) - values).abs() / (1 + values.abs())).max().item() for name in names}
    closest_name = min(errors, key=errors.__getitem__)
    return closest_name if errors[closest_name] <= _FORMULA_TOLERANCE else None


@torch.no_grad()
def _record_calls(
    model: nn.Module, sites: Mapping[str, ActivationSite], run_model: Callable[[nn.Module], object]
) -> None:
    """Run `model` in evaluation mode, and fill in `sites` from the calls of their modules."""
    tracker = _ChannelTracker()
    # The number of layer outputs before each site's first call, and before its current call.
    first_counts: dict[str, int] = {}
    current_counts: dict[str, int] = {}

    def start_call(name: str, *_: object) -> None:
        current_counts[name] = len(tracker.outputs)
        first_counts.setdefault(name, current_counts[name])

    def record_call(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        site = sites[name]
        x = args[0] if len(args) == 1 and not kwargs else None
        is_float_tensor = isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 0
        has_layer = len(tracker.outputs) > current_counts[name]
        if x is None or not is_float_tensor or has_layer or getattr(output, "shape", None) != x.shape:
            site.is_elementwise = False
            return
        site.inplace |= output is x and site.formula != "identity"
        if (layout := tracker.infer_layout(x)) not in site.layouts:
            site.layouts.append(layout)

    def record_kan_layer(layer: KANModule, _: object, output: Any) -> None:
        if isinstance(output, Tensor):
            tracker.record(output, layer.channel_axis)

    def run_with_tracker(model: nn.Module) -> Tensor:
        with tracker:
            run_model(model)
        return torch.empty(0)

    _separate_shared_modules(model, list(sites))
    with ExitStack() as stack:
        for name in sites:
            module = model.get_submodule(name)
            stack.enter_context(module.register_forward_pre_hook(partial(start_call, name)))
            stack.enter_context(module.register_forward_hook(partial(record_call, name), with_kwargs=True))
        for module in model.modules():
            if isinstance(module, KANModule):
                stack.enter_context(module.register_forward_hook(record_kan_layer))
        call_model(model, run_with_tracker)
    for name, count in first_counts.items():
        sites[name].is_last = count == len(tracker.outputs)


def _separate_shared_modules(model: nn.Module, names: list[str]) -> None:
    """Give each of `names` its own module, so that a hook can tell their calls apart."""
    seen_modules = set()
    for name in names:
        module = model.get_submodule(name)
        if module in seen_modules:
            model.set_submodule(name, copy_with_shared_tensors(module))
        seen_modules.add(module)
