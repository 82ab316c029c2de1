"""The recurrent job: forecasting or language modeling."""

import logging
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from kanzoo.data.scaling import compute_scales
from kanzoo.data.series.overlap import compute_anchors
from kanzoo.data.series.source import SPLITS, SeriesSettings, get_split_windows
from kanzoo.data.text.corpus import TextSettings, load_conversation_corpus, load_corpus
from kanzoo.data.text.tokenizers import Tokenizer
from kanzoo.errors import KanzooError, check_choice
from kanzoo.models.forecaster import KANRNNForForecasting
from kanzoo.models.rnn import KANRNNForCausalLM
from kanzoo.models.rnn_config import KANRNNConfig
from kanzoo.tasks.conversation import ConversationTask
from kanzoo.tasks.forecasting import LOSSES, ForecastTask
from kanzoo.tasks.language import LanguageTask
from kanzoo.tasks.pretrained import load_pretrained_model, use_pretrained_tokenizer
from kanzoo.training.checkpoint import list_checkpoints
from kanzoo.training.memory import check_memory, count_min_recurrent_activations
from kanzoo.training.settings import TrainSettings
from kanzoo.training.task import Task

logger = logging.getLogger(__name__)

_MODEL_CLASSES: dict[str, type[PreTrainedModel]] = {"forecast": KANRNNForForecasting, "language": KANRNNForCausalLM}


@dataclass
class RNNSettings:
    """The model settings.

    Args:
        task: forecast or language.
        cell: gru, lstm, rnn or tkan.
        kan: Which projections are KAN layers: both, input or recurrent.
        basis: The basis of every KAN layer.
        basis_options: The options of the basis, as in --model.basis_options.grid_size 8.
        twin: Whether to train the MLP baseline instead (`baseline`): the torch.nn layer with as many parameters.
        layers: The number of recurrent layers (`num_hidden_layers`, `num_layers`).
        width: The size of the hidden state (`hidden_size`).
        embedding: The input size of the first recurrent layer (`embedding_size`).
        dropout: The dropout probability between the layers and before the head.
        context: For language, the sequence length in tokens (`seq_len`).
        window: For forecast, the number of input time steps (`context_length`, `lookback`).
        horizon: For forecast, the number of predicted time steps (`prediction_length`).
        patch: For forecast, the number of time steps per step of the recurrence (`patch_length`).
        mix_series: For forecast, whether one recurrence reads all series together. Otherwise each series is
            forecast independently.
        loss: For forecast, the training loss: mse or mae.
        pretrained: A saved or bundled model to fine-tune (`model_name_or_path`). It determines every model setting
            except task, context and loss.
    """

    task: str = "forecast"
    cell: str = "gru"
    kan: str = "both"
    basis: str = "bspline"
    basis_options: dict[str, Any] = field(default_factory=dict)
    twin: bool = False
    layers: int = 1
    width: int = 32
    embedding: int = 16
    dropout: float = 0.0
    context: int = 64
    window: int = 48
    horizon: int = 24
    patch: int = 4
    mix_series: bool = False
    loss: str = "mse"
    pretrained: str | None = None

    def check(self) -> None:
        check_choice("task", self.task, _MODEL_CLASSES)
        check_choice("loss", self.loss, LOSSES)

    def build_model(self, **data_config: Any) -> PreTrainedModel:
        """Build a new model. `data_config` has the `KANRNNConfig` fields that depend on the data."""
        self.check()
        config = KANRNNConfig(
            cell=self.cell,
            kan=self.kan,
            basis=self.basis,
            basis_options=self.basis_options,
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            embedding_size=self.embedding,
            dropout=self.dropout,
            max_position_embeddings=self.context,
            window=self.window,
            horizon=self.horizon,
            patch=self.patch,
            mix_series=self.mix_series,
            **data_config,
        )
        model_class = _MODEL_CLASSES[self.task]
        return model_class(config.twin(model_class) if self.twin else config)


@dataclass
class RNNData(SeriesSettings, TextSettings):
    """The data settings: a series to forecast, or text.

    Args:
        path: For forecast, a CSV, xlsx or Parquet file. For language, any text source that the gpt job accepts.
            By default a generated Mackey-Glass series, or Python's language reference.
    """


@dataclass
class RNNJob:
    """Trains a recurrent KAN, or its MLP baseline, to forecast a series or to model text."""

    model: RNNSettings = field(default_factory=RNNSettings)
    data: RNNData = field(default_factory=RNNData)
    train: TrainSettings = field(default_factory=lambda: TrainSettings(batch_size=32, eval_every=100))

    def prepare_resume(self, run_directory: Path) -> None:
        """Select the columns that the run was started with. Earlier releases read some time columns as series."""
        checkpoints = list_checkpoints(run_directory)
        if self.model.task == "forecast" and self.data.columns is None and checkpoints:
            # A damaged checkpoint is reported when it is loaded.
            with suppress(OSError, KanzooError):
                self.data.columns = KANRNNConfig.from_pretrained(checkpoints[-1] / "model").columns

    def build_meta_model(self) -> PreTrainedModel:
        """Build the model without reading data: with an estimated vocabulary size, or for one series."""
        self.data.check()
        if self.model.task == "language":
            return self._build_model(vocab_size=self.data.estimate_vocab_size())
        return self._build_model()

    def create_task(self, accelerator: Accelerator) -> Task:
        with torch.device("meta"):
            config = self.build_meta_model().config
        if self.model.task == "language":
            return self._create_language_task(accelerator)
        return self._create_forecast_task(accelerator, config.window, config.horizon)

    def _create_language_task(self, accelerator: Accelerator) -> Task:
        def initialize_model(tokenizer: Tokenizer) -> PreTrainedModel:
            separator_id = tokenizer.end_of_text
            return self._initialize_model(
                accelerator, vocab_size=tokenizer.size, bos_token_id=separator_id, eos_token_id=separator_id
            )

        if self.data.has_conversations():
            conversations = load_conversation_corpus(self.data, self.model.context)
            return ConversationTask(initialize_model(conversations.tokenizer), conversations, self.train.batch_size)
        corpus = load_corpus(self.data, self.model.context, self.train.count_examples())
        return LanguageTask(initialize_model(corpus.tokenizer), corpus, self.model.context)

    def _create_forecast_task(self, accelerator: Accelerator, window: int, horizon: int) -> ForecastTask:
        series = self.data.read_series()
        split_sizes = self.data.compute_split_sizes(len(series.values))
        train_size, validation_size, _ = split_sizes
        for split in SPLITS[:2]:
            get_split_windows(series.values, split_sizes, split, window, horizon)  # Raises if the split is too short.
        train_values = series.values[:train_size]
        model = self._initialize_model(
            accelerator,
            columns=series.columns,
            means=train_values.mean(0).tolist(),
            scales=compute_scales(train_values).tolist(),
            data={
                "rows": split_sizes,
                "fingerprint": series.compute_fingerprint(train_size),
                "anchors": compute_anchors(series.values[: train_size + validation_size]),
                "schema": series.schema and asdict(series.schema),
            },
        )
        sizes_text = ", ".join(f"{size:,} {split}" for size, split in zip(split_sizes, SPLITS, strict=True))
        logger.info(f"{len(series.columns)} series; {sizes_text} rows.")
        if series.schema is not None:
            logger.info(f"{series.schema.format_summary()} The last time is {series.last_time}.")
        return ForecastTask(model, series, self.model.loss)

    def _initialize_model(self, accelerator: Accelerator, **data_config: Any) -> PreTrainedModel:
        """Check that the model fits in memory, then build it with the run's seed."""
        with torch.device("meta"):
            meta_model = self._build_model(**data_config)
        config = meta_model.config
        step_count = self.model.context if self.model.task == "language" else config.window // config.patch
        check_memory(meta_model, count_min_recurrent_activations(config, step_count), self.train, accelerator)

        torch.manual_seed(self.train.seed)
        model = self._build_model(**data_config)
        logger.info(f"{model.num_parameters():,} parameters, hidden size {model.config.hidden_size}.")
        return model

    def _build_model(self, **data_config: Any) -> PreTrainedModel:
        if self.model.pretrained is None:
            return self.model.build_model(**data_config)
        self.model.check()
        model = load_pretrained_model(
            self.model, self.train, [_MODEL_CLASSES[self.model.task]], overridable_settings=["task", "context", "loss"]
        )
        if self.model.task == "language":
            use_pretrained_tokenizer(self.data, self.model.pretrained)
        elif data_config:
            if model.config.mix_series and data_config["columns"] != model.config.columns:
                raise KanzooError(f"This model reads its series together, so they must be {model.config.columns}.")
            model.config.update(data_config)
        return model
