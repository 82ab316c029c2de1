"""Image classifiers stacked from convolutional units or, in the `flat` architecture, from fully connected units."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModel, initialization
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndNoAttention, ImageClassifierOutputWithNoAttention

from kanzoo.errors import KanzooError, check_choice, check_fraction, check_int
from kanzoo.layers.conv_units import ConvUnitFactory
from kanzoo.models.base import KANPreTrainedModel
from kanzoo.models.base_config import BasisConfig
from kanzoo.models.baselines import find_baseline_config
from kanzoo.models.image_processing import register_image_classifier

ARCHITECTURES = ("small", "vgg", "resnet", "flat")
_ARCHITECTURES_WITH_DEPTH = ("vgg", "resnet")
_MAX_STAGE_COUNT = 64
_MAX_DEPTH = 64
_MAX_WIDTH = 1 << 17

# The MLP baseline copies these fields, and multiplies the widths by a factor from a geometric sequence.
_BASELINE_FIELDS = (
    "architecture",
    "depths",
    "stem_stride",
    "dropout",
    "image_size",
    "num_channels",
    "id2label",
    "label2id",
)
_MIN_WIDTH_FACTOR = 0.25
_MAX_WIDTH_FACTOR = 4096.0
_MAX_WIDTH_FACTOR_RATIO = 1.002


class KANConvNetConfig(BasisConfig):
    """The config of `KANConvNetForImageClassification`: a sequence of stages, then a classifier.

    Each stage starts with a unit that changes the number of channels. Max pooling halves the image in every stage but
    the last or, for `resnet`, in every stage but the first.

    Args:
        architecture: `small` has one unit per stage. `vgg` adds `depths` units before the pooling. `resnet` adds
            `depths` residual pairs of units after the pooling. `flat` has no convolutions and no pooling.
        widths: The number of channels of each stage. For `flat`, the size of each hidden layer.
        depths: The depth of all stages, or a list of depths that repeats over the stages. The default is 1 for `vgg`
            and `resnet`. It must be 0 for `small` and `flat`.
        unit: `dense`, `shared`, `bottleneck`, `multiresolution` or `plain`, or a list of them that repeats over the
            stages. `flat` supports `dense`, `shared` and `plain`.
        stem_stride: The stride of the first unit, for large images. Its kernel size is `max(3, 2 * stem_stride - 1)`.
        dropout: The dropout probability before the classifier.
        image_size: The height and width of the input, in pixels.
        num_channels: The number of channels of the input.
        basis: The basis of every KAN layer.
        basis_options: The options of `basis`, such as `{"grid_size": 8}`.
        format_version: The version of the saved format. Leave it at its default.
        **kwargs: The arguments of `transformers.PreTrainedConfig`, such as `num_labels` and `id2label`.
    """

    model_type = "kan_convnet"

    architecture: str = "small"
    widths: list[int] | tuple[int, ...] = (16, 32, 48)
    depths: int | list[int] | None = None
    unit: str | list[str] = "dense"
    stem_stride: int = 1
    dropout: float = 0.0
    image_size: int = 32
    num_channels: int = 3

    size_limits: ClassVar = {"image_size": 4096, "num_channels": 4096, "stem_stride": 16}

    def resolve_fields(self) -> None:
        super().resolve_fields()
        check_choice("architecture", self.architecture, ARCHITECTURES)
        check_fraction("dropout", self.dropout)
        if not isinstance(self.widths, list | tuple) or not 1 <= len(self.widths) <= _MAX_STAGE_COUNT:
            raise KanzooError(f"widths must list 1 to {_MAX_STAGE_COUNT} stages, as in [16, 32], not {self.widths!r}.")
        self.widths = list(self.widths)
        has_depth = self.architecture in _ARCHITECTURES_WITH_DEPTH
        if self.depths is None:
            self.depths = 1 if has_depth else 0
        for width, depth in zip(self.widths, self.get_stage_depths(), strict=True):
            check_int("Each width", width, 1, _MAX_WIDTH)
            check_int("Each depth", depth, 0, _MAX_DEPTH)
            if depth and not has_depth:
                raise KanzooError(f"The {self.architecture} architecture has no depths: use vgg or resnet.")
        # The units validate the remaining fields.
        with torch.device("meta"):
            list(_build_stages(self))

    def get_stage_depths(self) -> list[int]:
        assert self.depths is not None
        return self._expand_pattern("depths", self.depths, len(self.widths), "stages")

    def get_stage_unit_kinds(self) -> list[str]:
        return self._expand_pattern("unit", self.unit, len(self.widths), "stages")

    def create_unit_factory(self) -> ConvUnitFactory:
        return ConvUnitFactory(self.basis, self.basis_options or {})

    def twin(self) -> "KANConvNetConfig":
        """Create the config of the MLP baseline.

        Returns:
            The same architecture with `unit="plain"`, and with `widths` scaled to the nearest parameter count.
        """
        copied_fields = {name: getattr(self, name) for name in _BASELINE_FIELDS}
        factors = _list_width_factors(min(_MAX_WIDTH_FACTOR, _MAX_WIDTH / max(self.widths)))

        def create_baseline(factor_index: int) -> KANConvNetConfig:
            widths = [max(1, round(width * factors[factor_index])) for width in self.widths]
            return KANConvNetConfig(unit="plain", widths=widths, **copied_fields)

        return find_baseline_config(self, KANConvNetForImageClassification, create_baseline, range(len(factors)))


def _list_width_factors(max_factor: float) -> list[float]:
    """Return a geometric sequence from `_MIN_WIDTH_FACTOR` to `max_factor`, by repeatedly halving its intervals."""
    factors = [_MIN_WIDTH_FACTOR, max_factor]
    while factors[1] / factors[0] > _MAX_WIDTH_FACTOR_RATIO:
        midpoints = [math.sqrt(low * high) for low, high in itertools.pairwise(factors)]
        factors = sorted(factors + midpoints)
    return factors


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _ChannelsLast(nn.Module):
    """Converts to the memory format in which basis expansion and convolution are fastest."""

    def forward(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last)


def _build_stages(config: KANConvNetConfig) -> Iterator[nn.Sequential]:
    if config.architecture == "flat":
        yield _build_flat_stage(config)
    else:
        for index in range(len(config.widths)):
            yield _build_conv_stage(config, index)


def _build_flat_stage(config: KANConvNetConfig) -> nn.Sequential:
    factory = config.create_unit_factory()
    sizes = itertools.pairwise([config.num_channels * config.image_size**2, *config.widths])
    stage = nn.Sequential(nn.Flatten())
    for kind, (in_features, out_features) in zip(config.get_stage_unit_kinds(), sizes, strict=True):
        stage.append(factory.build_flat_unit(kind, in_features, out_features))
    return stage


def _build_conv_stage(config: KANConvNetConfig, index: int) -> nn.Sequential:
    factory = config.create_unit_factory()
    kind = config.get_stage_unit_kinds()[index]
    depth = config.get_stage_depths()[index]
    in_channels = config.num_channels if index == 0 else config.widths[index - 1]
    out_channels = config.widths[index]
    stride = config.stem_stride if index == 0 else 1
    kernel_size = max(3, 2 * stride - 1)

    def build_inner_unit() -> nn.Module:
        return factory.build_unit(kind, out_channels, out_channels)

    stage = nn.Sequential(factory.build_unit(kind, in_channels, out_channels, kernel_size, stride), _ChannelsLast())
    if config.architecture == "resnet":
        if index > 0:
            stage.append(nn.MaxPool2d(2, ceil_mode=True))
        for _ in range(depth):
            stage.append(Residual(build_inner_unit(), build_inner_unit()))
    else:
        for _ in range(depth):
            stage.append(build_inner_unit())
        if index < len(config.widths) - 1:
            stage.append(nn.MaxPool2d(2, ceil_mode=True))
    return stage


class _ConvNet(KANPreTrainedModel):
    """The stages and the pooling. A subclass adds its head, and calls `post_init`."""

    config: KANConvNetConfig
    main_input_name = "pixel_values"

    def __init__(self, config: KANConvNetConfig) -> None:
        super().__init__(config)
        self.stages = nn.ModuleList(_build_stages(config))
        self.pool = nn.Sequential()
        if config.architecture != "flat":
            self.pool.extend([nn.BatchNorm2d(config.widths[-1]), nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        self.pool.append(nn.Dropout(config.dropout))

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, nn.Conv2d | nn.Linear):
            initialization.kaiming_normal_(module.weight, nonlinearity="linear")

    def _compute_features(
        self, pixel_values: Tensor, output_hidden_states: bool | None
    ) -> tuple[Tensor, Tensor, tuple[Tensor, ...] | None]:
        """Return the last stage's output, the pooled features and, if requested, the hidden states."""
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        x = pixel_values.contiguous(memory_format=torch.channels_last)
        hidden_states = [pixel_values]
        for stage in self.stages:
            x = stage(x)
            if output_hidden_states:
                hidden_states.append(x)
        return x, self.pool(x), tuple(hidden_states) if output_hidden_states else None


class KANConvNetModel(_ConvNet):
    """A convolutional KAN without a head. `transformers.AutoModel` loads this class.

    Args:
        config: The architecture, the kind of unit and the basis.
    """

    config: KANConvNetConfig
    _keys_to_ignore_on_load_unexpected = (r"^classifier\.",)

    def __init__(self, config: KANConvNetConfig) -> None:
        super().__init__(config)
        self.post_init()

    def forward(
        self, pixel_values: Tensor, output_hidden_states: bool | None = None, **_: Any
    ) -> BaseModelOutputWithPoolingAndNoAttention:
        """Compute the features of a batch of images.

        Args:
            pixel_values: Standardized images of shape `(batch, num_channels, image_size, image_size)`.
            output_hidden_states: Whether to return `hidden_states`: the input, then each stage's output. The default
                is `config.output_hidden_states`.

        Returns:
            An output with the last stage's `last_hidden_state` of shape `(batch, widths[-1], height, width)`, and
            `pooler_output` of shape `(batch, widths[-1])`. `flat` has one stage, without the last two axes.
        """
        return BaseModelOutputWithPoolingAndNoAttention(*self._compute_features(pixel_values, output_hidden_states))


class KANConvNetForImageClassification(_ConvNet):
    """An image classifier built from convolutional KAN units.

    Args:
        config: The architecture, the kind of unit and the basis.
    """

    config: KANConvNetConfig

    def __init__(self, config: KANConvNetConfig) -> None:
        super().__init__(config)
        feature_count = config.widths[-1]
        if config.architecture == "flat":
            kind = config.get_stage_unit_kinds()[-1]
            self.classifier = config.create_unit_factory().build_flat_projection(kind, feature_count, config.num_labels)
        else:
            self.classifier = nn.Linear(feature_count, config.num_labels)
        self.post_init()

    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> ImageClassifierOutputWithNoAttention:
        """Classify a batch of images.

        Args:
            pixel_values: Standardized images of shape `(batch, num_channels, image_size, image_size)`.
            labels: Class indices of shape `(batch,)`, to compute the loss.
            output_hidden_states: Whether to return `hidden_states`: the input, then each stage's output. The default
                is `config.output_hidden_states`.
            **kwargs: Passed to transformers' loss function.

        Returns:
            An output with `logits` of shape `(batch, num_labels)` and, if `labels` is passed, the scalar `loss`.
        """
        _, pooled_features, hidden_states = self._compute_features(pixel_values, output_hidden_states)
        logits = self.classifier(pooled_features)
        loss = None if labels is None else self.loss_function(labels, logits, self.config, **kwargs)
        return ImageClassifierOutputWithNoAttention(loss=loss, logits=logits, hidden_states=hidden_states)


AutoModel.register(KANConvNetConfig, KANConvNetModel, exist_ok=True)
register_image_classifier(KANConvNetForImageClassification)
