"""Reads the cells of CSV, xlsx and Parquet files, within limits on their decoded size."""

import csv
import gzip
import itertools
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kanzoo.data.tables.blocks import create_block, join_blocks
from kanzoo.data.tables.cells import TEXT_DTYPE, RawTable
from kanzoo.data.tables.csv_blocks import find_delimiter, iterate_csv_blocks
from kanzoo.data.tables.header import apply_header
from kanzoo.data.tables.limits import MAX_DECODED_BYTES, check_table_size
from kanzoo.errors import KanzooError, check_choice, summarize_error

_BATCH_ROW_COUNT = 1 << 13
# The default conversion turns integers with nulls into floats, which loses the digits of long identifiers.
_PANDAS_TYPES = {pa.string(): TEXT_DTYPE, pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
_READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    KeyError,
    csv.Error,
    zlib.error,
    zipfile.BadZipFile,
    ParseError,
    pa.ArrowException,
)


def read_table(path: Path, sheet: str | None = None) -> RawTable:
    """Read the cells of a CSV file or a workbook as text, or those of a Parquet file with their types."""
    if not path.is_file():
        raise KanzooError(f"There is no file {path}: give a CSV, TSV, xlsx or Parquet file.")
    check_table_size(str(path), byte_count=path.stat().st_size)
    try:
        match path.suffix.lower():
            case ".parquet":
                return _read_parquet(path)
            case ".xlsx" | ".xlsm":
                return _read_workbook(path, sheet)
            case _:
                return _read_csv(path)
    except KanzooError:
        raise
    except UnicodeError as error:
        raise KanzooError(f"{path} is not UTF-8 text: save it as CSV UTF-8, or as Parquet.") from error
    except _READ_ERRORS as error:
        raise KanzooError(f"{path} cannot be read as a table: {summarize_error(error)}") from error


def _read_csv(path: Path) -> RawTable:
    is_compressed = path.suffix.lower() == ".gz"
    if is_compressed:
        with gzip.open(path) as stream:
            # Seeking decompresses in small blocks, and stops at the end of the data.
            check_table_size(str(path), byte_count=stream.seek(MAX_DECODED_BYTES + 1))
    with (gzip.open if is_compressed else open)(path, "rt", encoding="utf-8-sig") as file:
        delimiter = find_delimiter(file, str(path))
        cells = join_blocks(iterate_csv_blocks(file, delimiter, str(path)), str(path))
    return apply_header(RawTable(cells, str(path), delimiter))


def _read_workbook(path: Path, sheet: str | None) -> RawTable:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        check_table_size(str(path), byte_count=sum(member.file_size for member in archive.infolist()))
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        names = [worksheet.title for worksheet in workbook.worksheets if any(_iterate_sheet_rows(worksheet))]
        if not names:
            raise KanzooError(f"{path} is empty.")
        if sheet is None and len(names) > 1:
            raise KanzooError(f"{path} has several sheets ({', '.join(names)}): choose one with --data.sheet.")
        check_choice("sheet", sheet or names[0], names)
        batches = itertools.batched(_iterate_sheet_rows(workbook[sheet or names[0]]), _BATCH_ROW_COUNT)
        cells = join_blocks((create_block(dict(batch), str(path)) for batch in batches), str(path))
    return apply_header(RawTable(cells, str(path)))


def _iterate_sheet_rows(worksheet: Any) -> Iterator[tuple[int, list[str]]]:
    # Some programs record a wrong range of used cells.
    worksheet.reset_dimensions()
    for line_number, values in enumerate(worksheet.values, 1):
        cells = ["" if value is None else str(value) for value in values]
        if any(cells):
            yield line_number, cells


def _read_parquet(path: Path) -> RawTable:
    with pq.ParquetFile(path) as file:
        check_table_size(str(path), row_count=file.metadata.num_rows, column_count=file.metadata.num_columns)
        batches, byte_count = [], 0
        for batch in file.iter_batches(batch_size=_BATCH_ROW_COUNT):
            byte_count += batch.nbytes
            check_table_size(str(path), byte_count=byte_count)
            batches.append(batch)
        cells = pa.Table.from_batches(batches, file.schema_arrow).to_pandas(types_mapper=_PANDAS_TYPES.get)
    is_row_counter = cells.index.names == [None] and cells.index.dtype.kind != "M"
    cells = cells.reset_index(drop=is_row_counter).rename(columns=str)
    if cells.empty:
        raise KanzooError(f"{path} is empty.")
    return RawTable(cells.set_axis(cells.index + 1), str(path))
