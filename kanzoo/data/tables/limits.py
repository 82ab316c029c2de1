"""Limits on the decoded size of a table."""

from kanzoo.errors import KanzooError

MAX_DECODED_BYTES = 1 << 30
MAX_CELL_COUNT = 200_000_000
MAX_COLUMN_COUNT = 20_000


def check_table_size(path: str, *, byte_count: int = 0, row_count: int = 0, column_count: int = 0) -> None:
    if byte_count > MAX_DECODED_BYTES:
        raise KanzooError(f"{path} holds more than the limit of 1 GiB, counted without compression: use fewer rows.")
    if column_count > MAX_COLUMN_COUNT:
        raise KanzooError(f"{path} has {column_count:,} columns, and the limit is {MAX_COLUMN_COUNT:,}.")
    if row_count * column_count > MAX_CELL_COUNT:
        raise KanzooError(f"{path} has more than the limit of {MAX_CELL_COUNT:,} cells: use fewer rows.")
