"""Feed-forward blocks for transformers: the KAN kinds and their MLP baselines, sized to the same parameter budget."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from kanzoo.errors import KanzooError, summarize_error
from kanzoo.layers.activation import KANActivation
from kanzoo.layers.base import BasisModule
from kanzoo.layers.families import create_edge_layer, get_activation_options, resolve_basis_options
from kanzoo.layers.parameter_budget import find_nearest_size
from kanzoo.plugins import check_registered, is_same_definition

FFN_KINDS = {
    "dense": "KAN layer, norm, KAN layer: a learned function on every edge.",
    "shared": "Linear, a learned function for each group of channels, linear.",
    "gated": "SwiGLU with a learned function for each channel of the gate.",
    "single": "One KAN layer, as wide as the model. It is not matched to the parameter budget.",
    "gelu": "The MLP baseline of shared.",
    "swiglu": "The MLP baseline of gated.",
}
DEFAULT_SHARED_GROUP_COUNT = 8

# A block's budget is this factor times `model_size**2` parameters: those of an MLP four times as wide as the model.
_BUDGET_FACTOR = 8
_BUDGET_TOLERANCE = 0.01
_HIDDEN_SIZE_ALIGNMENTS = (64, 32, 16, 8, 4, 2, 1)
# The search for the hidden size of a registered block stops at this multiple of the model size.
_MAX_HIDDEN_SIZE_RATIO = 64

type BlockBuilder = Callable[["FeedForwardFactory", int], nn.Module]

_REGISTRY: dict[str, BlockBuilder] = {}


def register_feed_forward[Builder: BlockBuilder](name: str) -> Callable[[Builder], Builder]:
    """Return a decorator that makes a feed-forward block available as `ffn=name` in the GPT and the ViT.

    It decorates an `nn.Module` subclass, or a function that returns a module. Either is called with
    `(factory, hidden_size)`, where `factory` is a `FeedForwardFactory`, and also on the meta device. The module maps
    `(batch, tokens, factory.model_size)` to the same shape. The model adds the norm, dropout and residual connection.

    Args:
        name: The name of the kind: letters, digits, `_` and `-`. It must not be registered to another definition.

    Returns:
        A decorator that registers the class or function and returns it.
    """
    # The name becomes part of flag values, and of the directory names of a comparison.
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d][\w-]*", name):
        raise KanzooError(
            f"register_feed_forward takes a name of letters, digits, _ and -, not {name!r}: "
            'write @register_feed_forward("my_block").'
        )

    def register_builder(builder: Builder) -> Builder:
        if name in FFN_KINDS or not is_same_definition(_REGISTRY.get(name, builder), builder):
            raise KanzooError(f"The feed-forward kind {name!r} is already registered. Choose another name.")
        _REGISTRY[name] = builder
        return builder

    return register_builder


def describe_registered_kinds() -> dict[str, str]:
    """Return the first line of the docstring of each kind that `register_feed_forward` has added."""
    return {name: inspect.cleandoc(builder.__doc__ or "").partition("\n")[0] for name, builder in _REGISTRY.items()}


def check_feed_forward_kind(kind: str) -> None:
    check_registered("feed-forward kind", kind, [*FFN_KINDS, *_REGISTRY])


class FeedForward(nn.Module):
    """Computes `down(between(up(x)))`, or with a gate `down(between(gate(x)) * up(x))`, then applies dropout."""

    def __init__(
        self, up: nn.Module, between: nn.Module, down: nn.Module, gate: nn.Module | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.up = up
        self.gate = gate
        self.between = between
        self.down = down
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            hidden = self.between(self.up(x))
        elif isinstance(self.between, KANActivation):
            hidden = self.between(self.gate(x), times=self.up(x))
        else:
            hidden = self.between(self.gate(x)) * self.up(x)
        return self.dropout(self.down(hidden))


class RegisteredBlock(nn.Module):
    """Holds a block from `register_feed_forward`: saves all of its tensors, and checks the shape of its output."""

    def __init__(self, kind: str, block: nn.Module) -> None:
        super().__init__()
        self.kind = kind
        self.block = block
        # `from_pretrained` builds a model on the meta device, so a tensor that is not saved would lose its values.
        for module in block.modules():
            constants = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
            for name, tensor in [*module.named_buffers(recurse=False), *constants.items()]:
                delattr(module, name)
                module.register_buffer(name, tensor, persistent=True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.block(x)
        if y.shape != x.shape:
            raise KanzooError(
                f"The feed-forward kind {self.kind!r} must return its input's shape {tuple(x.shape)}, "
                f"not {tuple(y.shape)}."
            )
        return y


class PlainRMSNorm(nn.Module):
    """RMSNorm that keeps values in the next layer's grid range. It has no gain: the edge functions can learn one."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)


@dataclass
class FeedForwardFactory:
    """Builds the feed-forward blocks of a model, and gives a registered block the model's settings and KAN layers.

    Args:
        model_size: The number of input and output features of a block.
        basis: The basis of the KAN layers.
        basis_options: The options of `basis`.
        groups: The number of learned functions in a `shared` or `gated` block, or `None` for the kind's default.
        bias: Whether the projections have a bias.
        dropout: The dropout probability on a block's output.
        init: The activation to which those functions are initialized, or `None` for the kind's default.
    """

    model_size: int
    basis: str = "bspline"
    basis_options: dict[str, Any] = field(default_factory=dict)
    groups: int | None = None
    bias: bool = False
    dropout: float = 0.0
    init: str | None = None

    def build_block(self, kind: str, hidden_size: int) -> FeedForward:
        check_feed_forward_kind(kind)
        if kind in _REGISTRY:
            return self._build_registered_block(kind, hidden_size)
        if kind == "single":
            layer = self.build_kan_layer(self.model_size, self.model_size)
            return FeedForward(nn.Identity(), nn.Identity(), layer, dropout=self.dropout)
        if kind == "dense":
            up = self.build_kan_layer(self.model_size, hidden_size)
            norm = PlainRMSNorm() if hidden_size > 1 else nn.Identity()
            down = self.build_kan_layer(hidden_size, self.model_size)
            return FeedForward(up, norm, down, dropout=self.dropout)
        up = nn.Linear(self.model_size, hidden_size, self.bias)
        down = nn.Linear(hidden_size, self.model_size, self.bias)
        gate = nn.Linear(self.model_size, hidden_size, self.bias) if kind in ("gated", "swiglu") else None
        return FeedForward(up, self._build_activation(kind, hidden_size), down, gate, self.dropout)

    def build_kan_layer(self, in_features: int, out_features: int) -> nn.Module:
        """Build a layer with a learned function on every edge, with the model's basis.

        Args:
            in_features: The size of the input's last axis.
            out_features: The size of the output's last axis.

        Returns:
            A `KANLinear`, or a `WavKANLinear` for `basis="wavkan"`.
        """
        return create_edge_layer(in_features, out_features, self.bias, self.basis, self.basis_options)

    def build_kan_activation(self, num_features: int, groups: int | None = None, init: str = "gelu") -> KANActivation:
        """Build a learned activation with the model's basis.

        Args:
            num_features: The size of the input's last axis.
            groups: The number of functions, unless the model sets `groups`. The default is one for each channel.
            init: The activation to which the functions are initialized, unless the model sets `ffn_init`.

        Returns:
            A `KANActivation`.
        """
        options = get_activation_options(self.basis_options)
        return KANActivation(
            num_features, basis=self.basis, groups=self.groups or groups, init=self.init or init, **options
        )

    def _build_registered_block(self, kind: str, hidden_size: int) -> FeedForward:
        try:
            block = _REGISTRY[kind](self, hidden_size)
        except KanzooError as error:
            raise KanzooError(f"The feed-forward kind {kind!r} cannot be built: {error}") from error
        except Exception as error:  # a plugin can raise any exception type
            raise KanzooError(
                f"The feed-forward kind {kind!r} failed when called with (factory, hidden_size={hidden_size}): "
                f"{type(error).__name__}: {summarize_error(error)}"
            ) from error
        if not isinstance(block, nn.Module):
            raise KanzooError(f"The feed-forward kind {kind!r} must build an nn.Module, not {type(block).__name__}.")
        for layer in block.modules():
            if isinstance(layer, BasisModule) and not self._has_model_basis(layer):
                raise KanzooError(
                    f"The feed-forward kind {kind!r} has a layer whose basis or basis options differ from the model's, "
                    "which cannot be saved: build it with factory.build_kan_layer or factory.build_kan_activation."
                )
        return FeedForward(nn.Identity(), RegisteredBlock(kind, block), nn.Identity(), dropout=self.dropout)

    def _has_model_basis(self, layer: BasisModule) -> bool:
        if layer.basis_name != self.basis:
            return False
        model_options = resolve_basis_options(self.basis, self.basis_options)
        # A config does not store these options for each layer, and the block sets them again when it is loaded.
        layer_options = {
            name: value for name, value in layer.get_options().items() if name not in ("base", "grid_range")
        }
        return all(model_options.get(name) == value for name, value in layer_options.items())

    def _build_activation(self, kind: str, hidden_size: int) -> nn.Module:
        if kind == "gelu":
            return nn.GELU()
        if kind == "swiglu":
            return nn.SiLU()
        if kind == "gated":
            return self.build_kan_activation(hidden_size, init="silu")
        return self.build_kan_activation(hidden_size, math.gcd(DEFAULT_SHARED_GROUP_COUNT, hidden_size))

    def count_parameters(self, kind: str, hidden_size: int) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in self.build_block(kind, hidden_size).parameters())

    def find_matching_hidden_size(self, kind: str) -> int:
        """Return the best-aligned hidden size whose parameter count is within 1% of the budget, or else the nearest."""
        if kind == "single":
            return self.model_size
        budget = _BUDGET_FACTOR * self.model_size**2
        required_divisor = (self.groups or 1) if kind in ("shared", "gated", *_REGISTRY) else 1

        # The search extrapolates from two aligned sizes. The exact count is slower to compute, and is not monotonic,
        # because the default number of groups depends on the hidden size.
        sample_size = _HIDDEN_SIZE_ALIGNMENTS[0] * required_divisor
        sample_count = self.count_parameters(kind, sample_size)
        count_increase = self.count_parameters(kind, 2 * sample_size) - sample_count

        def find_nearest_multiple(divisor: int) -> int:
            if kind in _REGISTRY:
                # The count of a registered block may not be linear in its hidden size.
                sizes = range(divisor, _MAX_HIDDEN_SIZE_RATIO * self.model_size + divisor, divisor)
                return find_nearest_size(sizes, lambda size: self.count_parameters(kind, size), budget)

            def estimate_parameter_count(quotient: int) -> float:
                return sample_count + count_increase * (quotient * divisor - sample_size) / sample_size

            return divisor * find_nearest_size(range(1, budget), estimate_parameter_count, budget, ties_to_even=True)

        for alignment in _HIDDEN_SIZE_ALIGNMENTS:
            hidden_size = find_nearest_multiple(math.lcm(alignment, required_divisor))
            if abs(self.count_parameters(kind, hidden_size) - budget) <= _BUDGET_TOLERANCE * budget:
                break
        return hidden_size
