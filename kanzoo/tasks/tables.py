"""Reads a table as features and a target, splits it, and computes the metrics of predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from kanzoo.data.columns import find_column
from kanzoo.data.tables.categories import match_categories
from kanzoo.data.tables.cells import RawTable, find_missing, match_pattern, to_text
from kanzoo.data.tables.holdout import select_held_out_rows, select_version_1_rows
from kanzoo.data.tables.schema import Schema
from kanzoo.data.tables.source import TableSource
from kanzoo.errors import KanzooError, check_choice, check_number
from kanzoo.science.estimators.predictor import TablePredictor
from kanzoo.science.estimators.sklearn_api import MAX_INPUTS

MIN_ROWS = 20
MAX_CLASSES = 200


@dataclass
class TableExamples:
    """The rows of a table that have a target.

    Args:
        features: The parsed input columns.
        target: The target column, with the same index as `features`.
        is_classification: Whether `target` holds class labels rather than numbers.
        missing_target_count: The number of rows that were dropped because they have no target.
        schema: The types and formats that the columns were parsed with.
        skipped_lines: The line numbers that were skipped as units or totals.
    """

    features: pd.DataFrame
    target: pd.Series
    is_classification: bool
    missing_target_count: int = 0
    schema: Schema = field(default_factory=Schema)
    skipped_lines: list[int] = field(default_factory=list)

    def split(self, fraction: float, seed: int, pipeline_version: int = 2) -> tuple["TableExamples", "TableExamples"]:
        """Return the training examples, and about `fraction` of the rows as held-out examples."""
        check_number("held_out", fraction, 0, 1)
        if pipeline_version == 1:
            is_held_out = select_version_1_rows(self.features, fraction, seed)
        else:
            is_held_out = select_held_out_rows(self.features, self.target, self.is_classification, fraction, seed)
        return self._select_rows(~is_held_out), self._select_rows(is_held_out)

    def _select_rows(self, mask: np.ndarray) -> "TableExamples":
        return TableExamples(self.features[mask], self.target[mask], self.is_classification)

    def compute_metrics(self, predictions: np.ndarray) -> dict[str, float]:
        if self.is_classification:
            return {"accuracy": float(np.mean(np.asarray(predictions) == self.target.to_numpy()))}
        errors = predictions - self.target.to_numpy()
        variance = self.target.var(ddof=0)
        mse = float(np.mean(errors**2))
        return {"rmse": mse**0.5, "mae": float(np.abs(errors).mean()), "r2": 1 - mse / variance if variance else 0.0}

    def compute_row_losses(self, predictions: np.ndarray) -> np.ndarray:
        """Return each row's 0-1 loss for classification, or its squared error for regression."""
        expected = self.target.to_numpy()
        if self.is_classification:
            return (np.asarray(predictions) != expected).astype(float)
        return (predictions - expected) ** 2


def read_table_examples(
    path: str,
    source: TableSource,
    target: str | None,
    drop: Sequence[str] = (),
    task: str = "auto",
    flag_prefix: str = "--",
) -> TableExamples:
    """Read a table, and separate its target from its features.

    Args:
        path: A CSV, TSV, xlsx or Parquet file.
        source: The options for reading it.
        target: The name of the target column. `None` raises an error that lists the columns.
        drop: The names of columns to exclude.
        task: "regress", "classify", or "auto", which classifies text, two-valued and zero-padded targets.
        flag_prefix: The prefix of the flags `target` and `drop` in error messages.
    """
    check_choice("task", task, ("auto", "classify", "regress"))
    table = source.read_cells(path)
    target = find_column("target", target, table.cells, path, f"{flag_prefix}target")
    dropped_names = {find_column("dropped", name, table.cells, path, f"{flag_prefix}drop") for name in drop}
    # An unnamed first column is a row index.
    feature_names = [name for name in table.cells if name not in ("", target, *dropped_names)]
    if len(feature_names) > MAX_INPUTS:
        raise KanzooError(f"{path} has {len(feature_names):,} input columns, and the limit is {MAX_INPUTS:,}.")
    known_schema = Schema({target: "number"} if task == "regress" else {})
    frame, schema = source.parse_cells(table.select_columns([*feature_names, target]), known_schema)
    if schema.types[target] == "date":
        raise KanzooError(f"The target {target!r} holds dates: turn them into a number of days.")
    has_target = frame[target].notna()
    values = frame[target][has_target]
    distinct_count = values.nunique()
    if len(values) < MIN_ROWS or not feature_names or distinct_count < 2:
        raise KanzooError(
            f"{path} needs at least {MIN_ROWS} rows in which {target!r} is present and varies, and an input column."
        )
    max_class_count = min(MAX_CLASSES, len(values) / 2)
    text = to_text(table.cells[target][has_target])
    is_zero_padded = distinct_count <= max_class_count and match_pattern(text, r"^0\d+$").any()
    is_categorical = schema.types[target] == "category" or distinct_count == 2 or is_zero_padded
    is_classification = task == "classify" or (task == "auto" and bool(is_categorical))
    if is_classification and distinct_count > max_class_count:
        raise KanzooError(
            f"The target {target!r} has {distinct_count} different values, which is too many for classes."
        )
    if is_classification and schema.types[target] == "number":
        # Zero-padded codes keep their text as the class label, and other numbers get a canonical format.
        if is_zero_padded:
            values = pd.Series(text.to_numpy(), values.index, name=target)
        else:
            values = values.map("{:.15g}".format)
    return TableExamples(
        features=frame[feature_names][has_target],
        target=values.astype(object) if is_classification else values,
        is_classification=is_classification,
        missing_target_count=int((~has_target).sum()),
        schema=schema,
        skipped_lines=table.skipped_lines,
    )


def parse_model_features(predictor: TablePredictor, table: RawTable, path: str, source: TableSource) -> pd.DataFrame:
    """Select the input columns of `predictor` from `table` by name, and parse them with its schema."""
    names = [find_column("feature", column.name, table.cells, path, None) for column in predictor.columns]
    features = predictor.parse_features(table.select_columns(names), source)
    _check_rows_have_input(predictor, features, table)
    return features


def _check_rows_have_input(predictor: TablePredictor, features: pd.DataFrame, table: RawTable) -> None:
    """Raise if a row, such as units or a footnote, has no usable input, unless every input was optional in training."""
    columns = [column for column in predictor.columns if column.is_used()]
    if all(column.missing for column in columns):
        return
    is_missing = features[[column.name for column in columns]].isna()
    if any(column.levels is None for column in columns):
        # If all numeric inputs of a row are missing, an unknown category in it is probably a label such as "Total".
        for column in columns:
            if column.levels:
                is_missing[column.name] |= match_categories(column.levels, features[column.name]) < 0
    lacks_input = is_missing.all(axis=1).to_numpy()
    if lacks_input.any():
        raise KanzooError(
            f"{table.format_location(int(lacks_input.argmax()))} has no usable value for {columns[0].name!r} or any "
            "other input of the model. Fill in the row, or remove it."
        )


def evaluate_table(predictor: TablePredictor, path: str, source: TableSource) -> dict[str, float | str]:
    """Return the metrics over all rows that have a target. `loss` is the mean squared error or the error rate."""
    table = source.read_cells(path)
    target = _parse_target(predictor, table, source)
    row_count = len(table.cells)
    features = parse_model_features(predictor, replace(table, cells=table.cells.loc[target.index]), path, source)
    examples = TableExamples(features, target, is_classification=predictor.classes is not None)
    predictions = predictor.predict_table(examples.features).iloc[:, 0].to_numpy()
    loss = float(examples.compute_row_losses(predictions).mean())
    description = f"all {len(target):,} rows that have a target, of {row_count:,}, including any that trained the model"
    losses = {"loss": loss} if examples.is_classification else {"loss": loss, "mse": loss}
    return {**losses, **examples.compute_metrics(predictions), "scored": description}


def _parse_target(predictor: TablePredictor, table: RawTable, source: TableSource) -> pd.Series:
    """Return the targets that are present: numbers, or class labels of `predictor` with `None` for an unknown label."""
    name = find_column("target", predictor.targets[0], table.cells, str(table.path), None)
    schema = replace(predictor.schema, types={name: "number" if predictor.classes is None else "category"})
    frame, _ = source.parse_cells(table.select_columns([name]), schema)
    target = frame[name].dropna()
    if predictor.classes is not None:
        indices = match_categories([str(label) for label in predictor.classes], target)
        is_present = (indices >= 0) | ~find_missing(to_text(target))
        if is_present.any() and (indices < 0).all():
            raise KanzooError(
                f"No value of {name!r} in {table.path} is one of the model's classes {predictor.classes}."
            )
        # The index -1 selects `None`.
        labels = np.array([*predictor.classes, None], dtype=object)[indices]
        target = pd.Series(labels, target.index, dtype=object)[is_present]
    if target.empty:
        raise KanzooError(f"No row of {table.path} has a value for {name!r}.")
    return target
