"""Code that the GPT and the ViT share: the config of the feed-forward blocks, and their insertion into a backbone."""

from typing import ClassVar

from torch import nn

from kanzoo.errors import KanzooError, check_int
from kanzoo.layers.feedforward import FFN_KINDS, FeedForward, FeedForwardFactory
from kanzoo.models.base import KANPreTrainedModel, mark_zero_initialized
from kanzoo.models.base_config import BasisConfig


class TransformerConfig(BasisConfig):
    """The feed-forward fields, documented in `KANGPTConfig`. List it before the transformers config class."""

    ffn: str | list[str] = "dense"
    ffn_width: int | dict[str, int] | None = None
    groups: int | None = None
    ffn_init: str | None = None
    # transformers' MLP is replaced as soon as it is built, so it gets the minimum size.
    intermediate_size: int = 1

    size_limits: ClassVar = {"hidden_size": 1 << 17, "num_hidden_layers": 1024, "num_attention_heads": 1 << 12}

    def resolve_fields(self) -> None:
        super().resolve_fields()
        if self.groups is not None:
            check_int("groups", self.groups)
        if self.intermediate_size != 1:
            raise KanzooError(f"{type(self).__name__} does not use intermediate_size: set ffn_width.")
        head_count = self.num_attention_heads
        if self.hidden_size % head_count:
            raise KanzooError(
                f"The width {self.hidden_size} is not divisible by {head_count} heads: "
                f"make it a multiple of {head_count}."
            )
        self.ffn_width = {kind: self._resolve_ffn_width(kind) for kind in dict.fromkeys(self.get_block_kinds())}

    def create_block_factory(self) -> FeedForwardFactory:
        return FeedForwardFactory(
            self.hidden_size, self.basis, self.basis_options or {}, self.groups, bias=True, init=self.ffn_init
        )

    def get_block_kinds(self) -> list[str]:
        return self._expand_pattern("ffn", self.ffn, self.num_hidden_layers, "blocks")

    def build_feed_forward(self, kind: str) -> FeedForward:
        return self.create_block_factory().build_block(kind, self._resolve_ffn_width(kind))

    def _resolve_ffn_width(self, kind: str) -> int:
        factory = self.create_block_factory()
        ffn_width = self.ffn_width.get(kind) if isinstance(self.ffn_width, dict) else self.ffn_width
        if ffn_width is None:
            return factory.find_matching_hidden_size(kind)
        check_int("ffn_width", ffn_width)
        # Builds a block on the meta device, which validates the remaining fields.
        factory.count_parameters(kind, ffn_width)
        return int(ffn_width)


class TransformerBackbone(KANPreTrainedModel):
    """Replaces the MLP of every block of a transformers backbone. List it before that backbone's class."""

    @property
    def blocks(self) -> nn.ModuleList:
        return self.layers

    def replace_attention_projections(self, block: nn.Module) -> None:
        """Do nothing. A backbone that supports `kan_attention` overrides this."""

    def post_init(self) -> None:
        """Replace the MLPs. The backbone's constructor calls this last, before any weight is initialized."""
        for block, kind in zip(self.blocks, self.config.get_block_kinds(), strict=True):
            block.mlp = self.config.build_feed_forward(kind)
            # The output projection of a registered block is not known.
            if kind in FFN_KINDS:
                mark_zero_initialized(block.mlp.down)
            self.replace_attention_projections(block)
        super().post_init()
