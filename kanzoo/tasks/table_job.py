"""The job of `kanzoo compare table`, which trains a KAN and an MLP on a table with the same optimizer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

from kanzoo.data.cache import compute_digest
from kanzoo.data.order import get_shuffled_indices
from kanzoo.data.paths import to_absolute_path
from kanzoo.data.scaling import is_constant
from kanzoo.data.tables.source import TableSource
from kanzoo.errors import KanzooError
from kanzoo.models.field import KANField, KANFieldConfig
from kanzoo.science.estimators.encoding import ColumnEncoder
from kanzoo.science.estimators.predictor import encode_table
from kanzoo.tasks.tables import TableExamples, read_table_examples
from kanzoo.training.settings import TrainSettings
from kanzoo.training.task import Batch, Evaluator, MetricSums, Task

_HELD_OUT_FRACTION = 0.2
# The splits do not depend on train.seed, so that all runs of a comparison share them.
_SPLIT_SEED = 0
_DEFAULT_SPLINE_OPTIONS = {"degree": 3, "grid_size": 4}


@dataclass
class TableModelSettings:
    """The model settings.

    Args:
        widths: The hidden layer sizes (`hidden_sizes`).
        basis: The basis of every KAN layer.
        basis_options: The options of the basis, as in --model.basis_options.grid_size 8.
        twin: Whether to train the MLP baseline instead (`baseline`): a GELU MLP with as many parameters.
    """

    widths: list[int] = field(default_factory=lambda: [32])
    basis: str = "bspline"
    basis_options: dict[str, Any] = field(default_factory=dict)
    twin: bool = False


@dataclass
class TableData(TableSource):
    """The data settings. The test split is 20% of the rows, and the validation split 20% of the remainder.

    Args:
        path: A CSV, TSV, xlsx or Parquet file.
        target: The column to predict.
        drop: Columns to exclude.
        task: regress or classify. By default a text or two-valued target is classified.
        pipeline_version: 2 stratifies the splits. A comparison that an earlier release started resumes with 1.
    """

    path: str | None = None
    target: str | None = None
    drop: list[str] = field(default_factory=list)
    task: str = "auto"
    pipeline_version: int = 2

    def resolve_paths(self) -> None:
        self.path = to_absolute_path(self.path)


class TableEvaluator(Evaluator):
    """Evaluates a model on the encoded rows of one split.

    Args:
        model: The model.
        inputs: The encoded features, of shape `(rows, in_features)`.
        targets: Class indices or standardized regression targets, of shape `(rows,)`.
        target_scale: The standard deviation that regression targets were divided by.
    """

    def __init__(self, model: KANField, inputs: Tensor, targets: Tensor, target_scale: float = 1.0) -> None:
        self.model = model
        self.inputs = inputs
        self.targets = targets
        self.target_scale = target_scale

    def __len__(self) -> int:
        return len(self.inputs)

    def iterate_batches(self, requests: Iterable[range]) -> Iterator[Batch]:
        return ((self.inputs[indices], self.targets[indices]) for indices in map(np.asarray, requests))

    def compute_sums(self, batch: Batch) -> dict[str, Tensor]:
        inputs, targets = batch
        outputs = self.model(inputs).float()
        row_count = torch.tensor(len(targets))
        if targets.is_floating_point():
            return {"row_count": row_count, "loss": (outputs[:, 0] - targets).square().sum()}
        return {
            "row_count": row_count,
            "loss": F.cross_entropy(outputs, targets, reduction="sum"),
            "correct_count": (outputs.argmax(1) == targets).sum(),
        }

    def compute_metrics(self, totals: MetricSums) -> dict[str, float]:
        loss = float(totals["loss"] / totals["row_count"])
        if "correct_count" in totals:
            return {"loss": loss, "accuracy": float(totals["correct_count"] / totals["row_count"])}
        return {"loss": loss, "rmse": self.target_scale * loss**0.5}

    def compute_fingerprint(self) -> str:
        return compute_digest(self.inputs.numpy().tobytes(), self.targets.numpy().tobytes())


class TableTask(Task):
    """Trains a model on shuffled rows, and selects the weights with the lowest validation loss."""

    unit = "rows"

    def __init__(
        self, model: KANField, training_split: TableEvaluator, validation: TableEvaluator, test_split: TableEvaluator
    ) -> None:
        super().__init__()
        self.model = model
        self.training_split = training_split
        self.validation = validation
        self.test_split = test_split
        self.identity = {
            "the table": training_split.compute_fingerprint(),
            "the validation rows of the table": validation.compute_fingerprint(),
        }

    def iterate_batches(self, requests: Iterable[range], seed: int) -> Iterator[Batch]:
        for positions in requests:
            _, indices = get_shuffled_indices(positions, len(self.training_split), seed)
            yield self.training_split.inputs[indices], self.training_split.targets[indices]

    def forward(self, *batch: Tensor) -> Tensor:
        return self.training_split.compute_sums(batch)["loss"] / len(batch[0])

    def count_training_examples(self) -> int:
        return len(self.training_split)

    def compute_score(self, metrics: dict[str, float]) -> list[float]:
        return [-metrics["loss"]]

    def create_test_evaluator(self, data: TableData) -> Evaluator:
        return self.test_split

    def get_output_layer(self) -> nn.Module:
        return self.model.layers[-1]


@dataclass
class TableJob:
    """Trains a KAN, or its MLP baseline, on a table by gradient descent."""

    model: TableModelSettings = field(default_factory=TableModelSettings)
    data: TableData = field(default_factory=TableData)
    train: TrainSettings = field(
        default_factory=lambda: TrainSettings(
            steps=1500, batch_size=128, learning_rate=1e-2, log_every=100, eval_every=100, checkpoint_every=0
        )
    )

    def create_task(self, accelerator: Accelerator) -> TableTask:
        data = self.data
        if data.path is None:
            raise KanzooError("Give the table with --data.path, and its target with --data.target.")
        examples = read_table_examples(data.path, data, data.target, data.drop, data.task, flag_prefix="--data.")
        non_test, test = examples.split(_HELD_OUT_FRACTION, _SPLIT_SEED, data.pipeline_version)
        training, validation = non_test.split(_HELD_OUT_FRACTION, _SPLIT_SEED, data.pipeline_version)
        encoders = [ColumnEncoder.fit(name, values, allow_asinh=True) for name, values in training.features.items()]
        classes = sorted(set(examples.target)) if examples.is_classification else None
        model = self._create_model(encoders, output_names=classes or [examples.target.name])

        def create_evaluator(split: TableExamples) -> TableEvaluator:
            inputs = encode_table(encoders, split.features).float()
            if classes is not None:
                return TableEvaluator(model, inputs, torch.tensor(np.searchsorted(classes, split.target)))
            target_scale = 1.0 if is_constant(training.target.to_numpy()) else float(training.target.std())
            targets = (split.target - training.target.mean()).to_numpy() / target_scale
            return TableEvaluator(model, inputs, torch.tensor(targets).float(), target_scale)

        return TableTask(model, create_evaluator(training), create_evaluator(validation), create_evaluator(test))

    def _create_model(self, encoders: list[ColumnEncoder], output_names: list[str]) -> KANField:
        input_names = [name for encoder in encoders for name in encoder.get_input_names()] or ["constant"]
        default_options = _DEFAULT_SPLINE_OPTIONS if self.model.basis.endswith("bspline") else {}
        config = KANFieldConfig(
            coordinates=input_names,
            # The range of encoded columns.
            ranges=[[-1.0, 1.0]] * len(input_names),
            field_names=output_names,
            widths=self.model.widths,
            basis=self.model.basis,
            basis_options=default_options | self.model.basis_options,
            activation="gelu",
        )
        torch.manual_seed(self.train.seed)
        return KANField(config.twin() if self.model.twin else config)
