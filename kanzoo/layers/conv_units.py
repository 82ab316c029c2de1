"""The units that image classifiers are stacked from. A norm before each basis keeps its inputs in the grid range."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kanzoo.errors import check_choice
from kanzoo.layers.activation import KANActivation
from kanzoo.layers.conv import KANConv2d
from kanzoo.layers.families import create_edge_layer, get_activation_options
from kanzoo.layers.feedforward import DEFAULT_SHARED_GROUP_COUNT

UNIT_KINDS = {
    "dense": "Norm, then a ConvKAN: a learned function for every kernel element.",
    "shared": "Convolution, norm, a learned function for each group of channels.",
    "bottleneck": "A 1x1 convolution to a quarter of the channels, norm, a ConvKAN, a 1x1 convolution back up.",
    "multiresolution": "Haar sub-bands, norm, then a ConvKAN over the sub-bands.",
    "plain": "Convolution, norm, GELU: the MLP baseline.",
}
FLAT_UNIT_KINDS = ("dense", "shared", "plain")
_BOTTLENECK_RATIO = 4
_HAAR_BAND_COUNT = 4


class ChannelActivation(KANActivation):
    """A `KANActivation` for inputs of shape `(batch, channels, ...)`. Pickled ConvNets refer to this class."""

    channel_axis = 1


class HaarBands(nn.Module):
    """Splits each channel into its 2x2 mean and its horizontal, vertical and diagonal detail, without downsampling."""

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 1, 0, 1), "replicate")
        left, right = x[..., :-1], x[..., 1:]
        row_bands = [left + right, left - right]
        sums = [band[..., :-1, :] + band[..., 1:, :] for band in row_bands]
        differences = [band[..., :-1, :] - band[..., 1:, :] for band in row_bands]
        return (torch.cat(sums + differences, dim=1) / 2).contiguous(memory_format=torch.channels_last)


@dataclass
class ConvUnitFactory:
    """Builds the units of a model whose KAN layers have `basis` and `basis_options`."""

    basis: str = "bspline"
    basis_options: dict[str, Any] = field(default_factory=dict)

    def build_unit(
        self, kind: str, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
    ) -> nn.Sequential:
        check_choice("unit", kind, UNIT_KINDS)
        conv_kwargs: dict[str, Any] = {"kernel_size": kernel_size, "stride": stride, "padding": kernel_size // 2}

        def build_norm_and_kan_conv(in_channels: int, out_channels: int) -> list[nn.Module]:
            return [
                nn.BatchNorm2d(in_channels),
                KANConv2d(in_channels, out_channels, **conv_kwargs, basis=self.basis, **self.basis_options),
            ]

        if kind == "dense":
            return nn.Sequential(*build_norm_and_kan_conv(in_channels, out_channels))
        if kind == "multiresolution":
            return nn.Sequential(HaarBands(), *build_norm_and_kan_conv(_HAAR_BAND_COUNT * in_channels, out_channels))
        if kind == "bottleneck":
            inner_channels = max(1, out_channels // _BOTTLENECK_RATIO)
            down = nn.Conv2d(in_channels, inner_channels, 1, bias=False)
            up = nn.Conv2d(inner_channels, out_channels, 1, bias=False)
            return nn.Sequential(down, *build_norm_and_kan_conv(inner_channels, inner_channels), up)
        convolution = nn.Conv2d(in_channels, out_channels, **conv_kwargs, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), self._build_activation(kind, out_channels))

    def build_flat_unit(self, kind: str, in_features: int, out_features: int) -> nn.Sequential:
        """Return a hidden unit for inputs of shape `(batch, in_features)`."""
        unit = nn.Sequential(self.build_flat_projection(kind, in_features, out_features))
        if out_features > 1:
            unit.append(nn.LayerNorm(out_features))
        if kind != "dense":
            unit.append(self._build_activation(kind, out_features))
        return unit

    def build_flat_projection(self, kind: str, in_features: int, out_features: int) -> nn.Module:
        """Return the first layer of a flat unit, without its norm and activation."""
        check_choice("unit for the flat architecture", kind, FLAT_UNIT_KINDS)
        if kind == "dense":
            return create_edge_layer(in_features, out_features, True, self.basis, self.basis_options)
        return nn.Linear(in_features, out_features)

    def _build_activation(self, kind: str, channel_count: int) -> nn.Module:
        if kind == "plain":
            return nn.GELU()
        groups = math.gcd(DEFAULT_SHARED_GROUP_COUNT, channel_count)
        return ChannelActivation(
            channel_count, channel_dim=1, basis=self.basis, groups=groups, **get_activation_options(self.basis_options)
        )
