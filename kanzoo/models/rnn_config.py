"""The config of the recurrent language model and the forecaster."""

from dataclasses import field
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import AutoConfig

from kanzoo.errors import KanzooError, check_choice, check_fraction
from kanzoo.layers.cells import KAN_PROJECTION_CHOICES
from kanzoo.layers.recurrent import KANGRU, KANLSTM, KANRNN, TKAN
from kanzoo.models.base import KANPreTrainedModel
from kanzoo.models.base_config import BasisConfig
from kanzoo.models.baselines import find_baseline_config

_KAN_CLASS_BY_CELL: dict[str, type[nn.Module]] = {"lstm": KANLSTM, "gru": KANGRU, "rnn": KANRNN, "tkan": TKAN}
_BASELINE_CLASS_BY_CELL: dict[str, type[nn.Module]] = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN, "tkan": nn.LSTM}
_MAX_HIDDEN_SIZE = 1 << 15


class KANRNNConfig(BasisConfig):
    """The config of `KANRNNForCausalLM` and `KANRNNForForecasting`.

    Args:
        cell: The recurrent cell: `lstm`, `gru`, `rnn` or `tkan`.
        kan: Which projections are KAN layers: `both`, `input`, `recurrent`, or `none` for the torch.nn layer. `tkan`
            supports only `both` and `none`.
        embedding_size: The input size of the first recurrent layer.
        hidden_size: The size of the hidden state.
        num_hidden_layers: The number of stacked recurrent layers.
        dropout: The dropout probability between the recurrent layers and before the head.
        vocab_size: For a language model, the number of tokens in the vocabulary.
        max_position_embeddings: For a language model, the number of tokens in a training or evaluation window. It does
            not limit the input length.
        bos_token_id: For a language model, the id of the beginning-of-sequence token.
        eos_token_id: For a language model, the id of the end-of-sequence token.
        pad_token_id: For a language model, the id of the padding token.
        window: For a forecaster, the number of input time steps.
        horizon: For a forecaster, the number of predicted time steps.
        patch: For a forecaster, the number of time steps in each step of the recurrence.
        mix_series: For a forecaster, whether one sequence contains all series. Otherwise each is forecast separately.
        columns: For a forecaster, the name of each series.
        means: The mean of each series, for standardization. The default is 0.
        scales: The scale of each series, for standardization. The default is 1.
        data: Metadata of the training data, which `kanzoo eval` and `kanzoo predict` read.
        basis: The basis of every KAN layer.
        basis_options: The options of `basis`, such as `{"grid_size": 8}`.
        format_version: The version of the saved format. Leave it at its default.
        **kwargs: The arguments of `transformers.PreTrainedConfig`.
    """

    model_type = "kan_rnn"

    cell: str = "lstm"
    kan: str = "both"
    embedding_size: int = 32
    hidden_size: int = 64
    num_hidden_layers: int = 1
    dropout: float = 0.0

    vocab_size: int = 257
    max_position_embeddings: int = 64
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None

    window: int = 96
    horizon: int = 96
    patch: int = 1
    mix_series: bool = False
    columns: list[str] = field(default_factory=lambda: ["value"])
    means: list[float] | None = None
    scales: list[float] | None = None
    data: dict[str, Any] | None = None

    size_limits: ClassVar = {
        "embedding_size": _MAX_HIDDEN_SIZE,
        "hidden_size": _MAX_HIDDEN_SIZE,
        "vocab_size": 1 << 24,
        "max_position_embeddings": 1 << 24,
        "window": 8192,
        "horizon": 8192,
        "patch": 8192,
        "num_hidden_layers": 64,
    }

    def resolve_fields(self) -> None:
        super().resolve_fields()
        check_choice("cell", self.cell, _KAN_CLASS_BY_CELL)
        check_choice("kan", self.kan, (*KAN_PROJECTION_CHOICES, "none"))
        check_fraction("dropout", self.dropout)
        if self.cell == "tkan" and self.kan in ("input", "recurrent"):
            raise KanzooError(f"The tkan cell has its KANs in the output gate, so kan={self.kan!r} does not apply.")
        series_count = len(self.columns)
        self.means = self.means or [0.0] * series_count
        self.scales = self.scales or [1.0] * series_count
        if series_count == 0 or len(self.means) != series_count or len(self.scales) != series_count:
            raise KanzooError("columns, means and scales must each have an entry for every series.")
        # The layers validate the remaining fields.
        with torch.device("meta"):
            self.build_recurrent_stack()

    def check_length(self, token_count: int) -> None:
        """Do nothing: unlike a GPT, a recurrent model accepts any `token_count`."""

    def build_recurrent_stack(self) -> nn.Module:
        sizes = self.embedding_size, self.hidden_size, self.num_hidden_layers
        kwargs: dict[str, Any] = {"batch_first": True, "dropout": self.dropout if self.num_hidden_layers > 1 else 0.0}
        if self.kan == "none":
            return _BASELINE_CLASS_BY_CELL[self.cell](*sizes, **kwargs)
        if self.cell != "tkan":
            kwargs["kan"] = self.kan
        return _KAN_CLASS_BY_CELL[self.cell](*sizes, **kwargs, basis=self.basis, **(self.basis_options or {}))

    def twin(self, model_class: type[KANPreTrainedModel]) -> "KANRNNConfig":
        """Create the config of the MLP baseline, which uses the torch.nn recurrent layer.

        Args:
            model_class: `KANRNNForCausalLM` or `KANRNNForForecasting`: the model whose parameters are counted.

        Returns:
            A config with `kan="none"` and the `hidden_size` that gives the nearest parameter count.
        """

        def create_baseline(hidden_size: int) -> KANRNNConfig:
            return KANRNNConfig.from_dict(self.to_dict() | {"kan": "none", "hidden_size": hidden_size})

        return find_baseline_config(self, model_class, create_baseline, range(1, _MAX_HIDDEN_SIZE + 1))


AutoConfig.register(KANRNNConfig.model_type, KANRNNConfig, exist_ok=True)
