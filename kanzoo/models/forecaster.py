"""A forecaster for multivariate series: a linear map of the input window, plus a recurrent network's correction."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import ModelOutput

from kanzoo.errors import KanzooError, check_int
from kanzoo.layers.base import KANModule
from kanzoo.models.base import mark_zero_initialized
from kanzoo.models.rnn_base import RecurrentPreTrainedModel, run_recurrent_stack
from kanzoo.models.rnn_config import KANRNNConfig

_MAX_PREDICTION_HORIZON = 1_000_000


@dataclass
class ForecastOutput(ModelOutput):
    """The scalar mean squared error `loss`, and `predictions` of shape `(batch, horizon, series)`."""

    loss: Tensor | None = None
    predictions: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None


class LinearForecast(KANModule):
    """The linear baseline: a `(horizon, window)` matrix applied to mean-centered windows.

    The matrix is a buffer, because it is fitted once and not trained.
    """

    weight: Tensor

    def __init__(self, window: int, horizon: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(horizon, window))

    def create_initial_tensors(self) -> dict[str, Tensor]:
        return {"weight": torch.zeros_like(self.weight)}

    def forward(self, past_values: Tensor) -> Tensor:
        mean = past_values.mean(1, keepdim=True)
        return mean + self.weight @ (past_values - mean)


class KANRNNForForecasting(RecurrentPreTrainedModel):
    """A forecaster that adds a recurrent KAN's correction to a linear forecast.

    `forward` takes standardized values, and `predict` takes values in their original units. In the shapes below,
    `series` is `len(config.columns)`.

    Args:
        config: The recurrent cell, the window and horizon, and the names and statistics of the series.
    """

    main_input_name = "past_values"

    def __init__(self, config: KANRNNConfig) -> None:
        super().__init__(config)
        self.series_per_sequence = len(config.columns) if config.mix_series else 1
        self.baseline = LinearForecast(config.window, config.horizon)
        self.embedding = nn.Linear(config.patch * self.series_per_sequence, config.embedding_size)
        self.recurrent = config.build_recurrent_stack()
        self.dropout = nn.Dropout(config.dropout)
        self.head = mark_zero_initialized(nn.Linear(config.hidden_size, config.horizon * self.series_per_sequence))
        self.post_init()

    def forward(
        self, past_values: Tensor, future_values: Tensor | None = None, output_hidden_states: bool | None = None
    ) -> ForecastOutput:
        """Forecast `config.horizon` steps for a batch of windows.

        Args:
            past_values: Standardized inputs of shape `(batch, window, series)`.
            future_values: Standardized targets of shape `(batch, horizon, series)`, to compute the loss.
            output_hidden_states: Whether to return `hidden_states`: the embedded patches, then each layer's output of
                shape `(sequences, patches, hidden_size)`. `sequences` is `batch` with `config.mix_series`, and
                otherwise `batch * series`. The default is `config.output_hidden_states`.

        Returns:
            An output with standardized `predictions` of shape `(batch, horizon, series)` and, if `future_values` is
            passed, the mean squared error as `loss`.
        """
        config = self.config
        batch_size = len(past_values)
        if past_values.shape[1:] != (config.window, len(config.columns)):
            raise KanzooError(
                f"past_values must be (batch, {config.window}, {len(config.columns)}), not {tuple(past_values.shape)}."
            )
        # Centering keeps the inputs in the grid range, even if their mean is outside the range of the training data.
        centered = past_values - past_values.mean(1, keepdim=True)
        left_padding = -config.window % config.patch
        sequences = F.pad(centered, (0, 0, left_padding, 0))
        if not config.mix_series:
            sequences = sequences.mT.flatten(0, 1)[..., None]
        patches = sequences.reshape(len(sequences), -1, config.patch * self.series_per_sequence)
        if output_hidden_states is None:
            output_hidden_states = config.output_hidden_states
        embeddings = self.embedding(patches)
        outputs, _ = run_recurrent_stack(self.recurrent, embeddings, output_all_layers=output_hidden_states)
        correction = self.head(self.dropout(outputs[-1][:, -1])).view(batch_size, -1, config.horizon).mT
        predictions = self.baseline(past_values) + correction
        loss = None if future_values is None else F.mse_loss(predictions, future_values)
        return ForecastOutput(loss, predictions, (embeddings, *outputs) if output_hidden_states else None)

    @torch.no_grad()
    def predict(self, history: Tensor | np.ndarray | list[list[float]], horizon: int | None = None) -> Tensor:
        """Forecast the steps that follow `history`, in the original units of the series.

        Args:
            history: Values of shape `(steps, series)`, with `steps >= config.window`. Only the last window is used.
            horizon: The number of steps to forecast. The default is `config.horizon`. Beyond that, the model's
                forecasts are fed back as inputs.

        Returns:
            A float64 CPU tensor of shape `(horizon, series)`.
        """
        config = self.config
        horizon = config.horizon if horizon is None else horizon
        check_int("horizon", horizon, 1, _MAX_PREDICTION_HORIZON)
        values = torch.as_tensor(history[-config.window :], dtype=torch.float64, device="cpu")
        if values.shape != (config.window, len(config.columns)):
            raise KanzooError(
                f"The history must have {len(config.columns)} series and at least the window's {config.window} steps, "
                f"but its last window has shape {tuple(values.shape)}."
            )
        means, scales = values.new_tensor([config.means, config.scales])
        past_values = ((values - means) / scales).to(self.device, self.dtype)[None]
        forecasts = []
        for _ in range(0, horizon, config.horizon):
            forecasts.append(self(past_values).predictions)
            past_values = torch.cat([past_values, forecasts[-1]], dim=1)[:, -config.window :]
        return torch.cat(forecasts, dim=1)[0, :horizon].to(values) * scales + means
