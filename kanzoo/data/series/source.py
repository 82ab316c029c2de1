"""A multivariate series at even steps, its splits in time order, and its windows."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from kanzoo.data.cache import compute_digest
from kanzoo.data.columns import find_column
from kanzoo.data.tables.source import TableSource
from kanzoo.errors import KanzooError

if TYPE_CHECKING:
    import pandas as pd

    from kanzoo.data.series.time_steps import Step
    from kanzoo.data.tables.schema import Schema

SPLITS = ("train", "validation", "test")
# Generated steps that are discarded, since they depend on the initial value.
_TRANSIENT_LENGTH = 500


@dataclass(frozen=True)
class Series:
    """`values` is `(steps, series)`, oldest first. `last_time + step` is the first future time."""

    values: np.ndarray
    columns: list[str]
    time_column: str
    last_time: "float | pd.Timestamp"
    step: "Step"
    schema: "Schema | None" = None

    def get_times(self, first_offset: int, step_count: int) -> "list[float | pd.Timestamp]":
        """Return `step_count` consecutive times. An offset of 0 is the last row, and 1 is the first future step."""
        return [self.last_time + offset * self.step for offset in range(first_offset, first_offset + step_count)]

    def compute_fingerprint(self, row_count: int) -> str:
        return compute_digest(self.values[:row_count].astype(np.float32).tobytes())


@dataclass
class SeriesSource:
    """The series file, and how to read it.

    Args:
        path: A CSV (gzipped or not), xlsx or Parquet file with a row for each time.
        time_column: The column of dates or step numbers. By default it is found from the values.
        columns: The series to use. By default every other column.
        day_first: Whether 01/02 is the first of February. Needed only if the dates do not show it.
        decimal: The decimal mark, . or ,. Needed only if the numbers do not show it.
        sheet: The sheet of a workbook that has several.
    """

    path: str | None = None
    time_column: str | None = None
    columns: list[str] | None = None
    day_first: bool | None = None
    decimal: str | None = None
    sheet: str | None = None

    def read_series(self, saved_schema: dict[str, Any] | None = None) -> Series:
        """Read the series in time order. `saved_schema` holds the fields of a trained model's `Schema`."""
        if self.path is None:
            return _generate_mackey_glass()
        # pandas takes a second to import, which only a series file should cost.
        from kanzoo.data.series.time_columns import find_time_columns, is_index_column, read_time_axis
        from kanzoo.data.tables.schema import Schema

        path, schema = self.path, Schema(**saved_schema or {})
        source = TableSource(self.sheet, self.decimal, self.day_first)
        table = source.read_cells(path)
        names = [
            find_column("series", name, table.cells, path, "--data.columns in training") for name in self.columns or []
        ]
        # The first column of a saved schema that is not a series is the time column.
        time_name = next((name for name in schema.types if name in table.cells and name not in names), None)
        if self.time_column is not None:
            time_name = find_column("time", self.time_column, table.cells, path, "--data.time_column")
        time_names = find_time_columns(table, names, time_name)
        if self.columns is None:
            names = [name for name in table.cells if name not in time_names and not is_index_column(table, name)]
        if not names or len(table.cells) < 2 or time_name in names:
            raise KanzooError(f"{path} needs a column of values beside the times, and at least two rows.")

        value_schema = replace(schema, types=dict.fromkeys(names, "number"))
        frame, value_schema = source.parse_cells(table.select_columns(names), value_schema)
        values = frame.to_numpy(float)
        if np.isnan(values).any():
            row_index, column_index = np.argwhere(np.isnan(values))[0]
            raise table.create_cell_error(names[column_index], row_index, "is a missing value. Fill it in.")
        if not time_names:
            return Series(values, self.columns or names, "step", len(values) - 1, 1, value_schema)

        known_notation = replace(value_schema, date_formats=schema.date_formats)
        axis = read_time_axis(table, time_names, known_notation, self.decimal, self.day_first)
        time_name = time_names[0]
        schema = replace(
            value_schema,
            types={time_name: "number" if isinstance(axis.last_time, float) else "date", **value_schema.types},
            date_formats={time_name: axis.date_format} if axis.date_format else {},
        )
        return Series(
            values[axis.order], self.columns or names, " ".join(time_names), axis.last_time, axis.step, schema
        )


@dataclass
class SeriesSettings(SeriesSource):
    """The series to train on. Without a path it is a generated Mackey-Glass series.

    Args:
        split: The training, validation and test sizes, in time order: three fractions, or three row counts.
    """

    split: list[float] = field(default_factory=lambda: [0.7, 0.1, 0.2])

    def compute_split_sizes(self, row_count: int) -> list[int]:
        """Return the number of rows in each of `SPLITS`."""
        has_row_counts = max(self.split, default=0) > 1
        # Fractions may sum to slightly more than 1 by rounding.
        max_total = row_count if has_row_counts else 1.0001
        if len(self.split) != 3 or not all(size >= 0 for size in self.split) or sum(self.split) > max_total:
            raise KanzooError(
                "data.split must be three fractions that sum to at most 1, or three row counts that sum to at most "
                f"the series' {row_count}, not {self.split}."
            )
        ends = np.cumsum(self.split) * (1 if has_row_counts else row_count)
        return np.diff(np.minimum(np.round(ends), row_count).astype(int), prepend=0).tolist()


def get_split_windows(values: np.ndarray, split_sizes: list[int], split: str, window: int, horizon: int) -> np.ndarray:
    """Return a `(windows, window + horizon, series)` view of every window whose horizon lies in `split`.

    A window's input may begin in the preceding split.
    """
    index = SPLITS.index(split)
    split_start, split_end = sum(split_sizes[:index]), min(sum(split_sizes[: index + 1]), len(values))
    input_start = max(0, split_start - window)
    if split_end - input_start < window + horizon:
        row_count, required_count = max(0, split_end - split_start), horizon + max(0, window - split_start)
        raise KanzooError(
            f"The series is too short: its {split} part has {row_count} rows, and a window of {window} "
            f"with a horizon of {horizon} needs {required_count}."
        )
    rows = values[input_start:split_end]
    return np.lib.stride_tricks.sliding_window_view(rows, window + horizon, axis=0).swapaxes(1, 2)


def _generate_mackey_glass(length: int = 4000, delay: int = 17, substep_count: int = 10) -> Series:
    """Integrate the chaotic `x' = 0.2 x(t - 17) / (1 + x(t - 17)^10) - 0.1 x` by Euler's method."""
    x = [1.2] * (delay * substep_count + 1)
    for _ in range((length + _TRANSIENT_LENGTH) * substep_count):
        lagged = x[-1 - delay * substep_count]
        x.append(x[-1] + (0.2 * lagged / (1 + lagged**10) - 0.1 * x[-1]) / substep_count)
    return Series(np.array(x[::substep_count][-length:])[:, None], ["x"], "t", length - 1, 1)
