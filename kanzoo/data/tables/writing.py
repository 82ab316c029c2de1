"""Writes CSV files that are safe to open in a spreadsheet."""

from pathlib import Path

import pandas as pd

from kanzoo.files import create_file_atomically

_FORMULA_START = r"[-+=@\t\r]"
_SIGNED_NUMBER = r"[-+] ?[$€£¥]?[\d., ]+([eE][-+]?\d+)? ?[$€£¥%]?|-+"
_BATCH_CELL_COUNT = 100_000


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a new file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    batch_size = max(1, _BATCH_CELL_COUNT // table.shape[1])
    header = _escape_formulas(table.columns.to_series()).tolist()
    with create_file_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        for start in range(0, len(table), batch_size):
            batch = table.iloc[start : start + batch_size].apply(_escape_formulas)
            batch.to_csv(file, header=header if start == 0 else False, index=False, lineterminator="\n")


def _escape_formulas(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "biufmM":
        return column
    text = column.astype("string[pyarrow]")
    is_formula = text.str.match(_FORMULA_START, na=False) & ~text.str.fullmatch(_SIGNED_NUMBER, na=False)
    return text.mask(is_formula, "'" + text)
