"""The fixed activations that a basis can use as its first feature."""

import math
import re
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kanzoo.errors import KanzooError, check_choice

BASE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    # The formula of `gelu_tanh` with GPT-2's order of operations, which rounds differently.
    "gelu_new": lambda x: 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": F.relu,
    # Multiplying by 1 makes the output and the gradient new tensors, as they are for the other activations.
    "identity": partial(torch.mul, other=1),
}
# The functions of other libraries' activation modules, to which `kanify` initializes a `KANActivation`.
_ADDITIONAL_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish": lambda x: x * (x + 3).clamp(0, 6) / 6,
    "mish": F.mish,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: F.relu(x).square(),
    "relu6": lambda x: x.clamp(0, 6),
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "tanh": torch.tanh,
    "zero": partial(torch.mul, other=0),
}
ACTIVATION_NAMES = (*BASE_ACTIVATIONS, *_ADDITIONAL_ACTIVATIONS)
# The `torch.nn.functional` activations that take a setting, as in `"leaky_relu(0.2)"`, and the name of that setting.
ACTIVATION_SETTINGS = {"elu": "alpha", "leaky_relu": "negative_slope"}

# `get_activation` adds each name that has a setting when it first parses it.
_RESOLVED_ACTIVATIONS = BASE_ACTIVATIONS | _ADDITIONAL_ACTIVATIONS


def get_activation(name: str) -> Callable[[Tensor], Tensor]:
    """Return the function for a name such as `"gelu"` or `"leaky_relu(0.2)"`."""
    if name not in _RESOLVED_ACTIVATIONS:
        function_name, _, setting = name.removesuffix(")").partition("(")
        _RESOLVED_ACTIVATIONS[name] = partial(
            getattr(F, function_name), **{ACTIVATION_SETTINGS[function_name]: float(setting)}
        )
    return _RESOLVED_ACTIVATIONS[name]


def check_activation(kind: str, name: object) -> None:
    """Raise unless `get_activation` accepts `name`. The error calls the value a `kind`."""
    function_name = str(name).partition("(")[0]
    if function_name not in ACTIVATION_SETTINGS:
        check_choice(kind, name, ACTIVATION_NAMES)
    elif not re.fullmatch(r"\w+\(-?\d+(\.\d+)?(e[-+]?\d+)?\)", str(name)):
        raise KanzooError(
            f"The {kind} {name!r} needs its {ACTIVATION_SETTINGS[function_name]}, as in '{function_name}(0.2)'."
        )
    get_activation(str(name))
