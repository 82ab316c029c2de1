"""Finds a table's header, and removes the rows that hold no data: titles, units and totals."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from kanzoo.data.tables.cells import RawTable, find_missing, match_pattern, to_text
from kanzoo.data.tables.dates import is_date
from kanzoo.data.tables.numbers import find_numbers
from kanzoo.errors import KanzooError

_SAMPLE_ROW_COUNT = 100
_MAX_SUBHEADER_COUNT = 3
_TOTAL_LABEL = re.compile(r"(?i)(grand )?(totals?|sum):?")


def apply_header(table: RawTable) -> RawTable:
    """Name the columns of `table`, whose cells are all the rows of a file, and keep only the data rows."""
    head = table.cells.iloc[:_SAMPLE_ROW_COUNT].fillna("")
    sample = np.array(
        [[cell.replace("\u00a0", " ").strip() for cell in row] for row in head.to_numpy().tolist()], dtype=object
    )
    is_label_row = _find_label_rows(sample)
    header_index = _find_header_row(sample, is_label_row, head.index.to_numpy())
    data_index = header_index + 1
    while data_index - header_index <= _MAX_SUBHEADER_COUNT and is_label_row[data_index : data_index + 1].any():
        data_index += 1
    if data_index == len(table.cells):
        raise KanzooError(f"{table.path} is empty, or has only a header.")

    names = _merge_header_rows(sample[header_index:data_index])
    data = replace(
        table, cells=table.cells.iloc[data_index:], skipped_lines=head.index[header_index + 1 : data_index].tolist()
    )
    return _remove_total_row(_name_columns(data, names, head.index[header_index]))


def _find_label_rows(sample: np.ndarray) -> np.ndarray:
    """Return which rows hold names or units: words, and no value, in the columns that hold numbers or dates below."""
    text = pa.chunked_array([pa.array(sample.ravel(), pa.string())])
    is_missing = find_missing(text).reshape(sample.shape)
    is_value = find_numbers(text).reshape(sample.shape)
    body = slice(len(sample) // 2, None)
    for index, cell in enumerate(sample[body][0]):
        if not is_value[body][0, index] and is_date(cell):
            is_value[:, index] = [is_date(cell) for cell in sample[:, index]]
    is_word = ~is_value & ~is_missing
    is_value_column = is_value[body].sum(0) > 9 * is_word[body].sum(0)
    is_label_row = is_word[:, is_value_column].any(1) & ~is_value[:, is_value_column].any(1)
    # A data row can have a word, such as "pending", in its only numeric column, or repeat the categories below.
    if is_value_column.sum() < 2:
        is_label_row &= is_missing[:, ~is_value_column].all(1)
    # An identifier such as S01 also marks a data row. A header may have such a name.
    has_digit = match_pattern(text, r"\d").reshape(sample.shape)
    is_label_row[1:] &= ~(has_digit[1:] & has_digit[body].all(0) & ~is_value_column).any(1)
    for index in np.flatnonzero(is_label_row[: body.start]).tolist():
        is_label_row[index] = not ((sample[body] == sample[index]) & is_word[index]).any()
    # Dashes stand for the units of dimensionless columns.
    return is_label_row | np.isin(sample, ["", "-"]).all(1)


def _find_header_row(sample: np.ndarray, is_label_row: np.ndarray, line_numbers: np.ndarray) -> int:
    """Return the index of the first row that is as full as most rows. The rows above it are titles."""
    filled_counts = (sample != "").sum(1)
    usual_count = Counter(filled_counts).most_common(1)[0][0]
    # The first column, an index, may have no name.
    is_full = filled_counts + (sample[:, 0] == "") >= max(usual_count, filled_counts[is_label_row].max(initial=0))
    # In a narrow table, lines of metadata are as full as the header, which follows a blank line or a comment.
    follows_blank_line = np.diff(line_numbers, prepend=0) > 1
    is_comment = np.array([cell.startswith("#") for cell in sample[:, 0]])
    follows_comment = np.append(False, is_comment[:-1]) & ~is_comment
    is_restart = is_full & is_label_row & (follows_blank_line | follows_comment)
    if is_restart.any() and not follows_blank_line[len(sample) // 2 :].all():
        return int(is_restart.argmax())
    return int(is_full.argmax())


def _merge_header_rows(rows: np.ndarray) -> list[str]:
    """Return the column names. Rows below the first one only distinguish equal names, or name the index."""
    names = rows[0].tolist()
    counts = Counter(names)
    if len(rows) > 1:
        names = [
            f"{name} {suffix}".strip() if counts[name] > 1 else name
            for name, suffix in zip(names, rows[1], strict=True)
        ]
        # pandas writes the name of the index on a row of its own.
        if len(rows) > 2 and not any(rows[-1, 1:]):
            names[0] = rows[-1, 0]
    return names


def _name_columns(table: RawTable, names: list[str], header_line: int) -> RawTable:
    """Apply `names`, and drop the columns that have neither a name nor a cell."""
    kept_indices: list[int] = []
    for index, name in enumerate(names):
        if not name:
            is_filled = to_text(table.cells.iloc[:, index]).to_numpy(zero_copy_only=False) != ""
            if not is_filled.any():
                continue
            # Only the first column, an index, may have cells and no name.
            if kept_indices:
                raise KanzooError(
                    f"{table.format_location(int(is_filled.argmax()))}: there is a cell in column {index + 1}, which "
                    f"the header on line {header_line} does not name. Name it, or quote cells that hold the delimiter."
                )
        kept_indices.append(index)
    columns = pd.Index([names[index] for index in kept_indices])
    if re.match(r"[-+]?\d", columns[0]) and find_numbers(to_text(columns[1:].to_series())).all():
        raise KanzooError(f"{table.path}, line {header_line} holds data, not column names: add a header row.")
    if columns.has_duplicates:
        raise KanzooError(f"{table.path} has two columns named {columns[columns.duplicated()][0]!r}: rename one.")
    return replace(table, cells=table.cells.iloc[:, kept_indices].set_axis(columns, axis=1))


def _remove_total_row(table: RawTable) -> RawTable:
    """Remove the last row if it is the only one with the label `Total`."""
    cells = table.cells
    for name, cell in cells.iloc[-1].items():
        if len(cells) > 1 and _TOTAL_LABEL.fullmatch(str(cell).strip()) and (cells[name] == cell).sum() == 1:
            return replace(table, cells=cells.iloc[:-1], skipped_lines=[*table.skipped_lines, int(cells.index[-1])])
    return table
