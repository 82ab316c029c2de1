"""Splits a delimited text file into blocks of rows."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from kanzoo.data.tables.blocks import Block, create_block
from kanzoo.data.tables.limits import check_table_size
from kanzoo.errors import KanzooError

# In order of preference: a decimal comma is far more common than a semicolon inside a cell.
_DELIMITERS = "\t;|,"
_SAMPLE_LINE_COUNT = 100
_MAX_LINE_LENGTH = 1 << 22
_BLOCK_LENGTH = 1 << 20
# A wide table gets longer blocks, since each column of each block has a fixed cost.
_BLOCK_LENGTH_PER_COLUMN = 1 << 11
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+\s*")


def find_delimiter(file: TextIO, path: str) -> str:
    """Return the delimiter that splits most sample lines and whose block of equally wide rows starts first.

    A delimiter that occurs only inside cells does not split the header, so its block starts later.
    """
    lines = list(itertools.islice(filter(str.strip, file), _SAMPLE_LINE_COUNT))
    _check_line_lengths(lines, path)
    file.seek(0)
    block_starts = {}
    for delimiter in _DELIMITERS:
        widths = [len(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))) for line in lines]
        if sum(width > 1 for width in widths) > len(widths) / 2:
            usual_width = Counter(width for width in widths if width > 1).most_common(1)[0][0]
            block_starts[delimiter] = widths.index(usual_width)
    return min(block_starts, key=block_starts.__getitem__, default=",")


def iterate_csv_blocks(file: TextIO, delimiter: str, path: str) -> Iterator[Block]:
    """Parse blocks of regular lines with Arrow, which is fast, and other blocks with Python's `csv` module."""
    line_number, block_length = 1, _BLOCK_LENGTH
    while lines := file.readlines(block_length):
        _check_line_lengths(lines, path)
        if (cells := _parse_regular_lines(lines, delimiter, path)) is not None:
            block, line_count = Block(np.arange(len(lines)) + line_number, cells), len(lines)
        else:
            rows, line_count = _parse_irregular_lines(lines, file, delimiter, line_number, path)
            block = create_block(rows, path)
        yield block
        line_number += line_count
        block_length = max(_BLOCK_LENGTH, _BLOCK_LENGTH_PER_COLUMN * block.cells.num_columns)


def _check_line_lengths(lines: list[str], path: str) -> None:
    if max(map(len, lines), default=0) > _MAX_LINE_LENGTH:
        raise KanzooError(f"{path} has a line longer than the limit of {_MAX_LINE_LENGTH:,} characters.")


def _parse_regular_lines(lines: list[str], delimiter: str, path: str) -> pa.Table | None:
    """Return the cells if each line is one row and all rows are equally wide, and otherwise `None`."""
    text = "".join(lines)
    # Arrow does not recognize a quote after a space, or notice that the last line leaves one open.
    if f'{delimiter} "' in text or lines[-1].count('"') % 2:
        return None
    names = [str(index) for index, _ in enumerate(next(csv.reader(lines[:1], delimiter=delimiter)) or [""])]
    check_table_size(path, row_count=len(lines), column_count=len(names))
    encoded = text.encode()
    try:
        cells = pyarrow.csv.read_csv(
            pa.py_buffer(encoded),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(encoded) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return cells if cells.num_rows == len(lines) else None


def _parse_irregular_lines(
    lines: list[str], file: TextIO, delimiter: str, first_line_number: int, path: str
) -> tuple[dict[int, list[str]], int]:
    """Return the rows that start in `lines` by line number, and the lines read. The last row may continue in `file`."""
    all_lines, line_copies = itertools.tee(itertools.chain(lines, file))
    reader = csv.reader(all_lines, delimiter=delimiter, skipinitialspace=True)
    rows, line_count = {}, 0
    try:
        while line_count < len(lines):
            row = next(reader)
            row_lines = list(itertools.islice(line_copies, reader.line_num - line_count))
            if len(row_lines) > 1:
                _check_multiline_row(row_lines, delimiter)
            rows[first_line_number + line_count] = row
            line_count = reader.line_num
    except csv.Error as error:
        raise KanzooError(
            f"{path}, line {first_line_number + line_count}: a double quote is not closed in its cell ({error}). "
            "Close or remove it."
        ) from error
    return rows, line_count


def _check_multiline_row(lines: list[str], delimiter: str) -> None:
    """Raise `csv.Error` if a cell that spans `lines` comes from an unclosed quote that has absorbed other rows."""
    stripped_lines = [line.strip() + "\n" for line in lines]
    next(csv.reader(stripped_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    # A later inch mark or ditto mark can close the quote with valid syntax.
    layouts = [[bool(_NUMBER.fullmatch(cell)) for cell in line.split(delimiter)] for line in lines]
    if len(layouts[0]) > 1 and any(layouts[0]) and all(layout == layouts[0] for layout in layouts):
        raise csv.Error(f"the cell would absorb {len(lines) - 1} more rows")
