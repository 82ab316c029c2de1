"""Joins the blocks of rows that a reader produces into one data frame of text."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from kanzoo.data.tables.cells import match_pattern
from kanzoo.data.tables.limits import check_table_size
from kanzoo.errors import KanzooError


class Block(NamedTuple):
    """Consecutive rows. The columns of `cells` are strings, and are named by their index."""

    line_numbers: np.ndarray
    cells: pa.Table


def create_block(rows: dict[int, list[str]], path: str) -> Block:
    """Build a block from the cells on each line. Short rows are padded with nulls."""
    width = max([1, *map(len, rows.values())])
    check_table_size(path, row_count=len(rows), column_count=width)
    lists = pa.array(rows.values(), pa.list_(pa.string()))
    starts, lengths = lists.offsets.to_numpy()[:-1], lists.value_lengths().to_numpy()
    columns = {str(index): lists.values.take(pa.array(starts + index, mask=lengths <= index)) for index in range(width)}
    return Block(np.array(list(rows), dtype=np.int64), pa.table(columns))


def join_blocks(blocks: Iterable[Block], path: str) -> pd.DataFrame:
    """Return the rows that are not blank, indexed by line number."""
    kept_blocks, row_count, column_count, byte_count = [], 0, 0, 0
    for block in map(_remove_blank_rows, blocks):
        row_count += block.cells.num_rows
        column_count = max(column_count, block.cells.num_columns)
        # Each string also has a 4-byte offset.
        byte_count += block.cells.nbytes - 4 * block.cells.num_rows * block.cells.num_columns
        check_table_size(path, byte_count=byte_count, row_count=row_count, column_count=column_count)
        kept_blocks.append(block)
    if row_count < 2:
        raise KanzooError(f"{path} is empty, or has only a header.")
    cells = pa.concat_tables([block.cells for block in kept_blocks], promote_options="default")
    line_numbers = np.concatenate([block.line_numbers for block in kept_blocks])
    return cells.to_pandas(types_mapper=pd.ArrowDtype).set_axis(line_numbers)


def _remove_blank_rows(block: Block) -> Block:
    is_filled = np.zeros(block.cells.num_rows, bool)
    for column in block.cells.itercolumns():
        is_filled |= match_pattern(column.fill_null(""), r"[^\s\x{a0}]")
        if is_filled.all():
            return block
    return Block(block.line_numbers[is_filled], block.cells.filter(is_filled))
