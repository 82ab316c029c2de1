"""A table's schema: the type of each column, inferred once at fit time and applied to every later input."""

import re
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kanzoo.data.tables.categories import parse_categories
from kanzoo.data.tables.cells import RawTable, find_missing, match_pattern, to_text
from kanzoo.data.tables.dates import SERIAL_FORMAT, convert_to_days, is_date, is_numeric_date, parse_dates
from kanzoo.data.tables.numbers import find_numbers, has_common_unit, parse_number_columns

ColumnType = Literal["number", "date", "category"]

MAX_CATEGORY_COUNT = 32
# Words among more distinct numbers than this are errors, and not categories.
_MIN_NUMBER_COUNT = 10
_SAMPLE_SIZE = 2000
_DATE_SAMPLE_SIZE = 50
_MAX_SUMMARY_COLUMN_COUNT = 60
_DATE_NAME = re.compile(r"(?i)(^|[\W_])(date|datetime|datum|fecha|ds|day)($|[\W_])|[a-z](?-i:Date)$")
_NUMERIC_KINDS = ("floating", "integer", "mixed-integer-float", "decimal", "empty")


@dataclass
class Schema:
    """How a table's text becomes values.

    Types never change after fitting. The decimal mark and the date formats describe the training file: they decide
    wherever a later file is ambiguous, and a file that is unambiguous in another notation is read in that one.

    Args:
        types: The type of each column.
        date_formats: The format of each date column that was text.
        decimal: The decimal mark, if the numbers showed it.
        delimiter: The delimiter of the CSV file that `decimal` applies to.
    """

    types: dict[str, ColumnType] = field(default_factory=dict)
    date_formats: dict[str, str] = field(default_factory=dict)
    decimal: str | None = None
    delimiter: str | None = None

    def format_summary(self) -> str:
        """Return a line such as `Columns: sold (date, %d/%m/%Y), area (number).`"""
        descriptions = [
            f"{name} ({column_type}, {self.date_formats[name]})"
            if name in self.date_formats
            else f"{name} ({column_type})"
            for name, column_type in self.types.items()
        ]
        if len(descriptions) > _MAX_SUMMARY_COLUMN_COUNT:
            descriptions[_MAX_SUMMARY_COLUMN_COUNT:] = [f"and {len(descriptions) - _MAX_SUMMARY_COLUMN_COUNT:,} more"]
        return f"Columns: {', '.join(descriptions)}.{' The decimal mark is a comma.' if self.decimal == ',' else ''}"


def infer_column_type(table: RawTable, name: str) -> ColumnType:
    """Infer a column's type from all its cells.

    A few words among many different numbers or dates do not make it a category: parsing reports them as errors.
    """
    column = table.cells[name]
    if column.dtype.kind == "M":
        return "date"
    if _has_numeric_values(column):
        return "number"
    if isinstance(column.dtype, pd.CategoricalDtype) or _has_unknown_objects(column):
        return "category"
    sample = _get_distinct_values(column.iloc[:: len(column) // _SAMPLE_SIZE + 1])
    is_number = find_numbers(sample)
    if _is_mostly_dates(sample.filter(~is_number)) and is_number.mean() < 0.5:
        return "date"
    # Many distinct numbers and no word in the sample settle the type without a pass over the whole column.
    text = sample if len(sample) > _SAMPLE_SIZE / 10 and is_number.all() else _get_distinct_values(column)
    number_count = int(find_numbers(text).sum())
    word_count = len(text) - number_count
    # In a data frame, a few distinct numbers that are stored as text are codes.
    if table.path is None and 0 < len(text) <= MAX_CATEGORY_COUNT and number_count > 0:
        return "category"
    # Identifiers are often a mix of integers and words, but seldom include fractions.
    has_fractions = match_pattern(text, r"^[-+]?\d+[.,]\d+$").sum() > max(_MIN_NUMBER_COUNT, word_count / 2)
    if word_count == 0 or has_fractions or number_count > max(_MIN_NUMBER_COUNT, 4 * word_count):
        return "date" if _has_numeric_dates(name, text) else "number"
    if len(sample) == 0 and _is_mostly_dates(text):
        return "date"
    # Measurements with a unit in each cell would be useless as categories, so parsing reports them.
    return "number" if len(sample) > MAX_CATEGORY_COUNT and has_common_unit(sample.to_pylist()) else "category"


def _get_distinct_values(column: pd.Series) -> pa.Array:
    text = pc.unique(to_text(column))
    return text.filter(~find_missing(text))


def _is_mostly_dates(distinct_text: pa.Array) -> bool:
    sample = distinct_text[:_DATE_SAMPLE_SIZE].to_pylist()
    return sum(map(is_date, sample)) > len(sample) / 2


def _has_numeric_dates(name: str, distinct_text: pa.Array) -> bool:
    """Return whether all cells are dates such as `20240131`, or serial dates in a column named like a date."""
    date_formats = ["%Y%m%d", SERIAL_FORMAT] if _DATE_NAME.search(name) else ["%Y%m%d"]
    return len(distinct_text) > 0 and any(
        all(is_numeric_date(cell.as_py(), date_format) for cell in distinct_text) for date_format in date_formats
    )


def _has_numeric_values(column: pd.Series) -> bool:
    return column.dtype.kind == "m" or pd.api.types.infer_dtype(column) in _NUMERIC_KINDS


def _has_unknown_objects(column: pd.Series) -> bool:
    return column.dtype == object and not all(map(pd.api.types.is_scalar, column))


def parse_table(
    table: RawTable, schema: Schema, *, decimal: str | None = None, day_first: bool | None = None
) -> tuple[pd.DataFrame, Schema]:
    """Parse every column of `table`.

    Args:
        table: The cells.
        schema: What is already known. The type of any other column is inferred.
        decimal: The decimal mark that the user gave.
        day_first: Whether the user said that days come before months.

    Returns:
        Columns of dtype float64, `datetime64` (in UTC) or category, with NaN for missing values, and their schema.
    """
    types = {name: schema.types.get(name) or infer_column_type(table, name) for name in table.cells}
    values, date_formats, number_text = {}, {}, {}
    for name, column in table.cells.items():
        if types[name] == "category":
            values[name] = parse_categories(to_text(column))
        elif types[name] == "date" and column.dtype.kind == "M":
            values[name] = column.dt.tz_convert(None) if column.dt.tz else column
        elif types[name] == "date":
            dates = parse_dates(table, name, _to_date_text(column), day_first, schema.date_formats.get(name))
            values[name], date_formats[name] = dates.to_utc(), dates.date_format
        elif _has_numeric_values(column):
            values[name] = _convert_numeric_column(table, name)
        else:
            number_text[name] = to_text(column)
    saved_decimal = schema.decimal if schema.delimiter == table.delimiter else None
    numbers, decimal = parse_number_columns(table, number_text, decimal, saved_decimal)
    values |= numbers
    frame = pd.DataFrame({name: values[name] for name in types}, index=table.cells.index, copy=False)
    return frame, Schema(types, date_formats, decimal, table.delimiter)


def _to_date_text(column: pd.Series) -> pa.ChunkedArray:
    """pandas stores a column of dates such as 20240131 as floats if it has a missing value."""
    return to_text(column.convert_dtypes() if column.dtype.kind == "f" else column)


def _convert_numeric_column(table: RawTable, name: str) -> np.ndarray:
    column = table.cells[name]
    values = (convert_to_days(column) if column.dtype.kind == "m" else column).to_numpy(float, na_value=np.nan)
    if np.isinf(values).any():
        raise table.create_cell_error(
            name, int(np.isinf(values).argmax()), "is not finite. Correct it, or leave it empty."
        )
    return values
