"""A fitted KAN with the encoding of its table. It is saved as a model directory with an additional `table.json`."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy.special import softmax

from kanzoo.data.tables.cells import RawTable, to_text
from kanzoo.data.tables.dates import is_date
from kanzoo.data.tables.schema import ColumnType, Schema
from kanzoo.data.tables.source import TableSource
from kanzoo.errors import KanzooError, summarize_error
from kanzoo.models.kan import KAN
from kanzoo.models.zoo import from_pretrained, locate
from kanzoo.science.estimators.encoding import ColumnEncoder
from kanzoo.science.jacobian import iterate_row_slices
from kanzoo.science.objective import to_class_logits
from kanzoo.science.plots import MAX_TITLE_LENGTH, add_histogram, create_panels

TABLE_FILE = "table.json"
# Version 2 added `schema` and `row_count`.
FORMAT_VERSION = 2
_BATCH_NUMEL = 1 << 18
# An entirely missing column is an error if its probability, at the missing rate of training, is below this.
_MIN_MISSING_COLUMN_PROBABILITY = 1e-6
# Partial dependence is averaged over a sample of rows, at equally spaced values and at every fourth percentile.
_EFFECT_ROW_COUNT = 100
_EFFECT_GRID_SIZE = 60
_MAX_EFFECT_PANEL_COUNT = 16
_MAX_LEGEND_ENTRY_COUNT = 12

type ClassLabel = str | int | float | bool


def encode_table(columns: list[ColumnEncoder], table: pd.DataFrame) -> torch.Tensor:
    """Return the float64 model inputs, `(rows, inputs)`. The columns of `table` are matched by position.

    If no column produces an input, the result is one column of zeros.
    """
    input_counts = [len(column.get_input_names()) for column in columns]
    inputs = torch.zeros(len(table), max(1, sum(input_counts)), dtype=torch.float64)
    blocks = inputs[:, : sum(input_counts)].split(input_counts, dim=1)
    for index, (column, block) in enumerate(zip(columns, blocks, strict=True)):
        block.copy_(torch.from_numpy(column.encode(table.iloc[:, index])))
    return inputs


@dataclass
class TablePredictor:
    """A fitted KAN with the encoding of its inputs and outputs.

    Args:
        model: The KAN, which takes the encoded columns.
        columns: The encoder of each feature column.
        schema: The column types and formats of the training table.
        row_count: The number of training rows, or `None` if the model was saved in format 1.
        targets: The names of the target columns.
        means: For regression, the mean of each target. A prediction is `output * scale + mean`.
        scales: For regression, the scale of each target.
        classes: For classification, the class labels.
    """

    model: KAN
    columns: list[ColumnEncoder]
    schema: Schema
    row_count: int | None
    targets: list[str]
    means: list[float] | None = None
    scales: list[float] | None = None
    classes: list[ClassLabel] | None = None

    def parse_features(self, table: RawTable, source: TableSource) -> pd.DataFrame:
        """Parse `table`, which has the model's columns in the model's order, by the saved schema."""
        names = [column.name for column in self.columns]
        table = replace(table, cells=table.cells.set_axis(names, axis=1))
        types = {column.name: self._get_column_type(column, table) for column in self.columns}
        features, _ = source.parse_cells(table, replace(self.schema, types=types))
        for column in self.columns:
            if len(features) > 1 and column.is_used() and features[column.name].isna().all():
                # Format 1 has no row count.
                missing_fraction = column.missing / self.row_count if self.row_count else min(column.missing, 0.5)
                if missing_fraction ** len(features) < _MIN_MISSING_COLUMN_PROBABILITY:
                    raise KanzooError(
                        f"All {len(features):,} values of {column.name!r} in {table.path or 'X'} are missing, and the "
                        "model needs them. Fill them in, or fit a model without that column."
                    )
        return features

    def _get_column_type(self, column: ColumnEncoder, table: RawTable) -> ColumnType:
        if column.name in self.schema.types:
            return self.schema.types[column.name]
        # Format 1 has no schema, and does not record which numeric inputs were dates.
        if column.levels is not None:
            return "category"
        sample = to_text(table.cells[column.name].dropna().iloc[:100]).to_pylist()
        return "date" if any(map(is_date, sample)) else "number"

    @torch.no_grad()
    def compute_outputs(self, table: pd.DataFrame) -> np.ndarray:
        """Return `(rows, targets)` predictions in the targets' units, or `(rows, classes)` logits."""
        input_count = sum(spec.in_features for spec in self.model.config.get_layer_specs())
        row_slices = iterate_row_slices(len(table), input_count, _BATCH_NUMEL)
        outputs = torch.cat([self.model(encode_table(self.columns, table.iloc[rows])) for rows in row_slices])
        if self.classes is not None:
            return to_class_logits(outputs).numpy()
        return outputs.numpy() * self.scales + self.means

    def predict_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the predicted targets and, for classification, the probability of each class."""
        outputs = self.compute_outputs(table)
        prediction_names = [f"predicted {name}" for name in self.targets]
        if self.classes is None:
            return pd.DataFrame(outputs, table.index, prediction_names)
        probability_names = [f"probability of {label}" for label in self.classes]
        predictions = pd.DataFrame(softmax(outputs, axis=1), table.index, probability_names)
        predictions.insert(0, prediction_names[0], np.array(self.classes, dtype=object)[outputs.argmax(1)])
        return predictions

    def get_input_names(self) -> list[str]:
        return [name for column in self.columns for name in column.get_input_names()]

    def compute_effects(self, table: pd.DataFrame) -> list[tuple[np.ndarray | list[str], np.ndarray]]:
        """Return the partial dependence of the outputs on each column, relative to the mean output.

        Each item holds the column's grid values or categories, and a `(values, outputs)` array. For an additive model
        these are its edge functions.
        """
        sample = table.sample(min(len(table), _EFFECT_ROW_COUNT), random_state=0)
        sample = sample.set_axis(range(table.shape[1]), axis=1)
        mean_output = self.compute_outputs(sample).mean(0)
        effects = []
        for index, column in enumerate(self.columns):
            values: np.ndarray | list[str]
            if column.levels is None:
                values = np.unique([*column.quantiles[::4], *np.linspace(column.low, column.high, _EFFECT_GRID_SIZE)])
            else:
                values = column.levels or [""]
            repeated_sample = sample.iloc[np.tile(np.arange(len(sample)), len(values))].copy()
            repeated_sample[index] = np.repeat(values, len(sample))
            outputs = self.compute_outputs(repeated_sample).reshape(len(values), len(sample), -1)
            effects.append((values, outputs.mean(1) - mean_output))
        return effects

    def plot_effects(self, table: pd.DataFrame) -> Figure:
        """Plot the partial dependence on the 16 columns with the largest effects, each over its histogram."""
        effects = self.compute_effects(table)
        labels = [str(label) for label in self.classes or self.targets]
        column_indices = sorted(range(len(effects)), key=lambda index: -effects[index][1].std(0).max())
        column_indices = column_indices[:_MAX_EFFECT_PANEL_COUNT]
        first_output = 0
        if self.classes is None:
            output_description = ", ".join(self.targets)
        elif len(labels) == 2:
            # In binary classification the logit of the first class is always 0.
            first_output = 1
            output_description = f"the log-odds of {labels[1]}"
        else:
            output_description = "the log-odds of each class"
        figure, panels = create_panels(len(column_indices), f"Effect on {output_description}"[:MAX_TITLE_LENGTH])
        for axes in panels[1:]:
            axes.sharey(panels[0])
        for axes, index in zip(panels, column_indices, strict=True):
            column = self.columns[index]
            values, effect = effects[index]
            if column.levels is None:
                lines = axes.plot(values, effect[:, first_output:])
                add_histogram(axes, column.quantiles)
            else:
                lines = axes.plot(effect[:, first_output:], "o")
                tick_labels = [level[:12] or "missing" for level in values]
                axes.set_xticks(range(len(tick_labels)), tick_labels, rotation=45, ha="right", size=7, parse_math=False)
            axes.set_xlabel(column.name[:36], parse_math=False)
        if 1 < len(lines) <= _MAX_LEGEND_ENTRY_COUNT:
            legend = figure.legend(lines, [f" {label[:20]}" for label in labels], loc="outside right upper")
            for text in legend.get_texts():
                text.set_parse_math(False)
        return figure

    def save(self, directory: Path) -> None:
        self.model.save_pretrained(directory)
        metadata = {
            "format_version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in ("row_count", "targets", "means", "scales", "classes")},
            "schema": asdict(self.schema),
            "columns": [asdict(column) for column in self.columns],
        }
        (directory / TABLE_FILE).write_text(json.dumps(metadata, indent=1))

    @classmethod
    def load(cls, name_or_path: str | Path) -> "TablePredictor":
        path = Path(locate(name_or_path), TABLE_FILE)
        try:
            metadata = json.loads(path.read_text())
            if metadata.pop("format_version") > FORMAT_VERSION:
                raise ValueError("it is from a newer kanzoo")
            metadata["columns"] = [ColumnEncoder(**column) for column in metadata["columns"]]
            metadata |= {"schema": Schema(**metadata.get("schema", {})), "row_count": metadata.get("row_count")}
            return cls(from_pretrained(path.parent, dtype=torch.float64), **metadata)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise KanzooError(f"Cannot read {path}, which `kanzoo fit` writes: {summarize_error(error)}") from error
