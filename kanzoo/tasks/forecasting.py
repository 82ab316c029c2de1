"""Series forecasting, with the last-value and linear baselines that `kanzoo eval` reports too."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kanzoo.data.order import get_shuffled_indices
from kanzoo.data.series.overlap import find_row_shift
from kanzoo.data.series.source import SPLITS, Series, SeriesSettings, SeriesSource, get_split_windows
from kanzoo.data.splits import ALL_SPLIT, normalize_split_name
from kanzoo.errors import KanzooError, check_choice
from kanzoo.models.forecaster import KANRNNForForecasting
from kanzoo.models.rnn_config import KANRNNConfig
from kanzoo.training.task import Batch, Evaluator, MetricSums, Task

LOSSES = {"mse": F.mse_loss, "mae": F.l1_loss}
# The number of values that `fit_linear_baseline` converts to float64 at once.
_FIT_CHUNK_NUMEL = 1 << 22
# The ridge penalty of the linear baseline, relative to the mean diagonal of the Gram matrix.
_RELATIVE_RIDGE = 1e-6


def standardize_series(series: Series, config: KANRNNConfig) -> np.ndarray:
    return ((series.values - config.means) / config.scales).astype(np.float32)


def read_model_series(config: KANRNNConfig, source: SeriesSource) -> Series:
    """Read the columns that a saved model was trained on, by name and in the order of `config.columns`."""
    series = replace(source, columns=config.columns).read_series((config.data or {}).get("schema"))
    if series.columns != config.columns:
        raise KanzooError("This model was not trained on the generated series: give it a file.")
    return series


def _find_split_sizes(series: Series, data_config: dict[str, Any]) -> list[int] | None:
    """Return the row counts of a model's splits in `series`, or `None` if it has none of the model's training rows."""
    sizes = data_config.get("rows", [0, 0, 0])
    if series.compute_fingerprint(sizes[0]) == data_config.get("fingerprint"):
        return sizes
    shift = find_row_shift(series.values, data_config.get("anchors", {}))
    if shift is None:
        return None
    split_ends = np.maximum(np.cumsum(sizes) + shift, 0)
    return np.diff(split_ends, prepend=0).tolist()


def fit_linear_baseline(windows: np.ndarray, window: int) -> Tensor:
    """Fit one least-squares map, shared by all series, from a centered window to its centered future.

    `windows` has shape `(examples, window + horizon, series)`, and the result has shape `(horizon, window)`.
    """
    gram = torch.zeros(window, windows.shape[1], dtype=torch.float64)
    chunk_size = max(1, _FIT_CHUNK_NUMEL // windows[0].size)
    for start in range(0, len(windows), chunk_size):
        rows = torch.tensor(windows[start : start + chunk_size], dtype=torch.float64).mT.flatten(0, 1)
        rows = rows - rows[:, :window].mean(1, keepdim=True)
        gram += rows[:, :window].T @ rows
    # The ridge is needed because centered windows are linearly dependent, and smooth windows nearly so.
    ridge = _RELATIVE_RIDGE * gram.diagonal().mean().clamp(min=1e-12) * torch.eye(window, dtype=gram.dtype)
    return torch.linalg.solve(gram[:, :window] + ridge, gram[:, window:]).T


def _split_windows(windows: np.ndarray, window: int) -> Batch:
    """Return the first `window` steps of each example, and the remaining steps."""
    values = torch.tensor(windows)
    return values[:, :window], values[:, window:]


class ForecastEvaluator(Evaluator):
    """Evaluates MSE and MAE on the standardized scale, over every window of a split."""

    def __init__(self, model: KANRNNForForecasting, windows: np.ndarray, with_baselines: bool = False) -> None:
        self.model = model
        self.windows = windows
        self.with_baselines = with_baselines

    @classmethod
    def for_split(cls, model: KANRNNForForecasting, series: Series, split: str | None) -> "ForecastEvaluator":
        """Create an evaluator, with baselines, for a split of `series`.

        If `split` is `None`, use the test split of the series that `model` was trained on, or all rows of any other.
        """
        config = model.config
        sizes = _find_split_sizes(series, config.data or {})
        default_split = ALL_SPLIT if sizes is None else "test"
        name = normalize_split_name(split) if split else default_split
        check_choice("split", name, (*SPLITS, ALL_SPLIT))
        if name == ALL_SPLIT:
            # Treat every row as part of the test split.
            sizes = [0, 0, len(series.values)]
            index = SPLITS.index("test")
            label = "all rows"
        elif sizes is None:
            raise KanzooError(f"This is not the series that the model was trained on, so it has no {name} split.")
        else:
            index = SPLITS.index(name)
            label = f"the {name} split"
        values = standardize_series(series, config)
        windows = get_split_windows(values, sizes, SPLITS[index], config.window, config.horizon)
        evaluator = cls(model, windows, with_baselines=True)
        last_row = min(sum(sizes[: index + 1]), len(series.values))
        first_row = last_row - config.horizon - len(windows) + 2
        evaluator.description = f"{label}: forecasts of rows {first_row:,} to {last_row:,} of {len(series.values):,}"
        return evaluator

    def __len__(self) -> int:
        return len(self.windows)

    def iterate_batches(self, requests: Iterable[range]) -> Iterator[Batch]:
        for indices in requests:
            yield _split_windows(self.windows[indices.start : indices.stop], self.model.config.window)

    def compute_sums(self, batch: Batch) -> dict[str, Tensor]:
        past, future = batch
        forecasts = {"": self.model(past).predictions}
        if self.with_baselines:
            forecasts |= {"last_value_": past[:, -1:], "linear_": self.model.baseline(past)}
        sums = {"values": torch.tensor(future.numel())}
        for prefix, forecast in forecasts.items():
            errors = forecast - future
            sums[f"{prefix}mse"] = errors.square().sum()
            sums[f"{prefix}mae"] = errors.abs().sum()
        return sums

    def compute_metrics(self, totals: MetricSums) -> dict[str, float]:
        means = {name: float(total / totals["values"]) for name, total in totals.items() if name != "values"}
        return {"loss": means["mse"]} | means


class ForecastTask(Task):
    """Trains a forecaster, and exports the weights with the lowest validation MSE."""

    unit = "windows"

    def __init__(self, model: KANRNNForForecasting, series: Series, loss: str) -> None:
        super().__init__()
        self.model = model
        self.series = series
        self.loss_function = LOSSES[loss]
        config = model.config
        assert config.data is not None
        self.split_sizes = config.data["rows"]
        values = standardize_series(series, config)
        self.windows, validation_windows = (
            get_split_windows(values, self.split_sizes, split, config.window, config.horizon) for split in SPLITS[:2]
        )
        self.validation = ForecastEvaluator(model, validation_windows)
        self.identity = {
            "the series or its split": [config.data["fingerprint"], *self.split_sizes[:2]],
            "the validation rows of the series": series.compute_fingerprint(sum(self.split_sizes[:2])),
        }
        # A pretrained model keeps its linear baseline, because it has learned that baseline's residual.
        if not model.baseline.weight.any():
            model.baseline.weight.copy_(fit_linear_baseline(self.windows, config.window))

    def iterate_batches(self, requests: Iterable[range], seed: int) -> Iterator[Batch]:
        for positions in requests:
            _, indices = get_shuffled_indices(positions, len(self.windows), seed)
            yield _split_windows(self.windows[indices], self.model.config.window)

    def forward(self, *batch: Tensor) -> Tensor:
        past, future = batch
        return self.loss_function(self.model(past).predictions.float(), future)

    def count_training_examples(self) -> int:
        return len(self.windows)

    def compute_score(self, metrics: dict[str, float]) -> list[float]:
        return [-metrics["mse"]]

    def create_test_evaluator(self, data: SeriesSettings) -> Evaluator | None:
        _, _, test_size = self.split_sizes
        return ForecastEvaluator.for_split(self.model, self.series, "test") if test_size else None

    def get_output_layer(self) -> nn.Module:
        return self.model.head
