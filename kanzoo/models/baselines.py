"""The rules that give a KAN model its MLP baseline."""

from collections.abc import Callable

from transformers import PreTrainedConfig

from kanzoo.layers.parameter_budget import find_nearest_size
from kanzoo.models.base import KANPreTrainedModel


def get_baseline_block_kind(kind: str, dense_baseline: str = "gelu") -> str:
    """Return the MLP block that a feed-forward block of `kind` is compared with.

    `shared` and `gated` blocks have an MLP of the same structure. The other KAN blocks have none, and get
    `dense_baseline`.
    """
    return {"shared": "gelu", "gelu": "gelu", "gated": "swiglu", "swiglu": "swiglu"}.get(kind, dense_baseline)


def find_baseline_config[Config: PreTrainedConfig](
    config: Config, model_class: type[KANPreTrainedModel], create_baseline: Callable[[int], Config], sizes: range
) -> Config:
    """Return `create_baseline(size)` for the size whose model has the parameter count nearest to that of `config`.

    The parameter count must not decrease over `sizes`.
    """
    budget = model_class.count_parameters(config)
    nearest_size = find_nearest_size(sizes, lambda size: model_class.count_parameters(create_baseline(size)), budget)
    return create_baseline(nearest_size)
