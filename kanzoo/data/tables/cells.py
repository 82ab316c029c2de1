"""The cells of a table before parsing, and errors that name a cell's location."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kanzoo.errors import KanzooError

# Spellings of a missing value in spreadsheets, databases and statistical exports. They apply to numbers and dates.
_MISSING_PATTERN = (
    r"(?i)^(|na|n/a|n\.a\.?|nan|nat|<na>|null|none|nil|missing|\\n|[-?.:*\x{2013}\x{2014}\x{2026}]+|#[a-z/0]+[!?]?)$"
)
_MAX_QUOTED_LENGTH = 40
TEXT_DTYPE = pd.ArrowDtype(pa.string())


@dataclass(frozen=True)
class RawTable:
    """A table whose text has not been parsed.

    Args:
        cells: One column for each header name. For a file, the index holds line numbers.
        path: The file's path, or `None` for a data frame that a program passed.
        delimiter: The delimiter of a CSV file.
        skipped_lines: The lines below the header that hold units or totals.
    """

    cells: pd.DataFrame
    path: str | None = None
    delimiter: str | None = None
    skipped_lines: list[int] = field(default_factory=list)

    def select_columns(self, names: list[str]) -> Self:
        return replace(self, cells=self.cells[names])

    def format_location(self, row_index: int) -> str:
        label = self.cells.index[row_index]
        return f"X, row {label}" if self.path is None else f"{self.path}, line {label}"

    def create_cell_error(self, name: str, row_index: int, problem: str) -> KanzooError:
        """Return an error such as `t.csv, line 5: 'area' holds 'x', which PROBLEM`."""
        text = to_text(self.cells[name].iloc[[row_index]])[0].as_py()[:_MAX_QUOTED_LENGTH]
        return KanzooError(f"{self.format_location(row_index)}: {name!r} holds {text!r}, which {problem}")


def to_text(column: pd.Series) -> pa.ChunkedArray:
    """Return the cells as strings without surrounding whitespace. A null becomes the empty string."""
    if column.dtype != TEXT_DTYPE:
        try:
            column = column.astype("string[pyarrow]").astype(TEXT_DTYPE)
        except UnicodeError as error:
            raise KanzooError(f"The column {column.name!r} holds binary data: leave it out.") from error
    text = pa.chunked_array(pa.array(column)).fill_null("")
    trimmed = pc.utf8_trim_whitespace(text)
    # The original shares its memory with `column`.
    return text if trimmed.equals(text) else trimmed


def match_pattern(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    """Return a boolean array that is true where a string contains a match of the RE2 `pattern`."""
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def find_missing(text: pa.ChunkedArray) -> np.ndarray:
    """Return a boolean array that is true for empty strings and for markers such as `NA`, `..` and `#REF!`."""
    return match_pattern(text, _MISSING_PATTERN)


def factorize_text(text: pa.ChunkedArray) -> tuple[np.ndarray, list[str]]:
    """Return an index for each string, and the distinct strings in order of first appearance."""
    distinct = pc.unique(text)
    return pc.index_in(text, distinct).to_numpy(zero_copy_only=False), distinct.to_pylist()
