"""An image classifier: transformers' ViT, with KAN feed-forward blocks."""

from typing import ClassVar

from torch import nn
from transformers import AutoModel, ViTConfig, ViTForImageClassification, ViTModel, ViTPreTrainedModel

from kanzoo.errors import KanzooError
from kanzoo.models.base import KANPreTrainedModel
from kanzoo.models.image_processing import register_image_classifier
from kanzoo.models.transformer import TransformerBackbone, TransformerConfig


class KANViTConfig(TransformerConfig, ViTConfig):
    """The config of `KANViTForImageClassification`.

    `ffn="shared", basis="rational"` follows the Kolmogorov-Arnold Transformer, and `ffn="kat"` has its exact block.

    Args:
        ffn: The kind of feed-forward block (`dense`, `shared`, `gated`, `single`, `gelu` or `swiglu`), or a list of
            kinds that repeats over the blocks.
        ffn_width: The hidden size of the feed-forward blocks, or a mapping from kind to hidden size. The default gives
            each block about `8 * hidden_size**2` parameters.
        groups: The number of learned functions in a `shared` block (8 by default) or a `gated` block (one per channel
            by default).
        ffn_init: The activation to which those functions are initialized. The default is `gelu` for `shared` and
            `silu` for `gated`.
        intermediate_size: Not used, and must be 1. Set `ffn_width` instead.
        basis: The basis of every KAN layer.
        basis_options: The options of `basis`, such as `{"grid_size": 8}`.
        format_version: The version of the saved format. Leave it at its default.
        **kwargs: The arguments of `transformers.ViTConfig`, such as `hidden_size`, `num_hidden_layers`,
            `num_attention_heads`, `image_size`, `patch_size`, `num_channels` and `num_labels`.
    """

    model_type = "kan_vit"

    size_limits: ClassVar = TransformerConfig.size_limits | {
        "image_size": 4096,
        "patch_size": 4096,
        "num_channels": 4096,
    }

    def resolve_fields(self) -> None:
        super().resolve_fields()
        if self.image_size % self.patch_size:
            raise KanzooError(f"The patch size {self.patch_size} must divide the image size {self.image_size}.")


class KANViTModel(TransformerBackbone, ViTModel):
    """A vision transformer without a head. `transformers.AutoModel` loads this class.

    `forward` is that of `transformers.ViTModel`. It returns an output with `last_hidden_state` of shape
    `(batch, 1 + patches, hidden_size)`, whose first token is the one that the classifier reads.

    Args:
        config: The sizes of the transformer, the kind of feed-forward block and the basis.
        add_pooling_layer: Whether to add transformers' pooler, for which a classifier has no weights.
        use_mask_token: Whether to add a mask token, for masked image modeling.
    """

    config: KANViTConfig
    _keys_to_ignore_on_load_unexpected = (r"^classifier\.",)

    def __init__(self, config: KANViTConfig, add_pooling_layer: bool = False, use_mask_token: bool = False) -> None:
        super().__init__(config, add_pooling_layer, use_mask_token)


class KANViTForImageClassification(KANPreTrainedModel, ViTForImageClassification):
    """A vision transformer with KAN feed-forward blocks.

    `forward` is that of `transformers.ViTForImageClassification`. It takes `pixel_values` of shape
    `(batch, num_channels, image_size, image_size)`, and optionally `labels` of shape `(batch,)`. It returns an output
    with `logits` of shape `(batch, num_labels)` and, if `labels` is passed, the scalar `loss`.

    Args:
        config: The sizes of the transformer, the kind of feed-forward block and the basis.
    """

    config: KANViTConfig

    def __init__(self, config: KANViTConfig) -> None:
        # Skips ViTForImageClassification's constructor, which would build an unmodified backbone.
        ViTPreTrainedModel.__init__(self, config)
        self.num_labels = config.num_labels
        self.vit = KANViTModel(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()


AutoModel.register(KANViTConfig, KANViTModel, exist_ok=True)
register_image_classifier(KANViTForImageClassification)
