"""Parses numbers as spreadsheets display them, with one decimal mark for a whole file."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kanzoo.data.tables.cells import RawTable, find_missing, match_pattern

DECIMAL_MARKS = (".", ",")
_SPACE = r"[ '\x{a0}\x{202f}\x{2009}]"
_SIGN = r"[-+\x{2212}]"
_SYMBOL = rf"(?:{_SPACE}?[$%\x{{20ac}}\x{{a3}}\x{{a5}}]{_SPACE}?)?"
_SAMPLE_SIZE = 100


def _build_number_pattern(decimal: str) -> str:
    grouping = "," if decimal == "." else "."
    integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:(?:[{grouping}]|{_SPACE})\d{{3}})+)"
    digits = rf"(?:{integer}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE]{_SIGN}?\d+)?"
    amount = f"{_SYMBOL}{digits}{_SYMBOL}"
    # Accounting formats write a negative amount in parentheses, or with a trailing minus.
    return rf"^(?:{_SIGN}?{amount}|{_SYMBOL}{_SIGN}{amount}|{_SYMBOL}\({amount}\)|{amount}-)$"


_NUMBER_PATTERNS = {decimal: _build_number_pattern(decimal) for decimal in DECIMAL_MARKS}
_ANY_NUMBER_PATTERN = "|".join([*_NUMBER_PATTERNS.values(), r"^[-+]?(?i:inf|infinity)$"])


def find_numbers(text: pa.ChunkedArray) -> np.ndarray:
    """Return a boolean array that is true for the strings that are numbers with either decimal mark."""
    return match_pattern(text, _ANY_NUMBER_PATTERN)


def _parse_plain_numbers(text: pa.ChunkedArray, decimal: str) -> np.ndarray | None:
    """Return the values if every string is missing or a number without formatting, and otherwise `None`."""
    if decimal == ",":
        if pc.any(pc.match_substring(text, ".")).as_py():
            return None
        text = pc.replace_substring(text, ",", ".")
    sample = text[:_SAMPLE_SIZE]
    markers = pa.array({"", *sample.filter(find_missing(sample)).to_pylist()}, text.type)
    text = pc.if_else(pc.is_in(text, markers), None, text)
    try:
        # A failing cast is slow, so it is tried on a few strings first.
        text[:_SAMPLE_SIZE].cast(pa.float64())
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def parse_numbers(text: pa.ChunkedArray, decimal: str) -> np.ndarray:
    """Return float64 values. A missing value becomes NaN, and a string that is not a number becomes infinity."""
    if (values := _parse_plain_numbers(text, decimal)) is not None:
        return values
    is_number = match_pattern(text, _NUMBER_PATTERNS[decimal])
    values = np.full(len(text), np.nan)
    values[~is_number] = np.where(find_missing(text.filter(~is_number)), np.nan, np.inf)
    numbers = text.filter(is_number)
    plain_values = _parse_plain_numbers(numbers, decimal)
    values[is_number] = _parse_formatted_numbers(numbers, decimal) if plain_values is None else plain_values
    return values


def _parse_formatted_numbers(text: pa.ChunkedArray, decimal: str) -> np.ndarray:
    text = pc.replace_substring(text, "\u2212", "-")
    is_negative = match_pattern(text, r"^\D*[-(]|-$")
    is_percentage = match_pattern(text, "%")
    digits = pc.replace_substring_regex(text, rf"[^-+\deE{decimal}]", "")
    magnitudes = pc.replace_substring(pc.utf8_trim(digits, "-+"), ",", ".").cast(pa.float64())
    return magnitudes.to_numpy(zero_copy_only=False) * np.where(is_negative, -1, 1) / np.where(is_percentage, 100, 1)


def parse_number_columns(
    table: RawTable, columns: dict[str, pa.ChunkedArray], decimal: str | None, saved_decimal: str | None
) -> tuple[dict[str, np.ndarray], str | None]:
    """Parse text columns with the one decimal mark under which all their cells are numbers.

    Args:
        table: The table that errors refer to.
        columns: The text of each numeric column.
        decimal: The mark that the user gave.
        saved_decimal: The mark of a fitted model's schema, which decides if both marks fit every cell.

    Returns:
        The values of each column, and the decimal mark, or `None` if the values do not depend on it.
    """
    sample = pa.chunked_array([chunk for text in columns.values() for chunk in text[:_SAMPLE_SIZE].chunks], pa.string())
    error_counts = {mark: np.isinf(parse_numbers(sample, mark)).sum() for mark in decimal or DECIMAL_MARKS}
    marks = [mark for mark, error_count in error_counts.items() if error_count == min(error_counts.values())]
    readings = {mark: {name: parse_numbers(text, mark) for name, text in columns.items()} for mark in marks}
    error_counts = {mark: sum(np.isinf(values).sum() for values in readings[mark].values()) for mark in readings}
    best_mark = min(error_counts, key=error_counts.__getitem__)
    for name, values in readings[best_mark].items():
        if np.isinf(values).any():
            problem = "is not a number. Correct it, or leave the column out."
            raise table.create_cell_error(name, int(np.isinf(values).argmax()), problem)
    if len(readings) == 1 or any(error_counts.values()):
        return readings[best_mark], best_mark
    if saved_decimal is not None:
        return readings[saved_decimal], saved_decimal
    _check_unambiguous(table, columns, readings["."], readings[","])
    return readings["."], None


def _check_unambiguous(
    table: RawTable,
    columns: dict[str, pa.ChunkedArray],
    point_values: dict[str, np.ndarray],
    comma_values: dict[str, np.ndarray],
) -> None:
    """Raise an error for a cell such as `1,234`. `1.234` is ambiguous only in a file with semicolons."""
    for name, text in columns.items():
        is_ambiguous = match_pattern(text, r"\d[.,]\d" if table.delimiter == ";" else r"\d,\d")
        if is_ambiguous.any():
            index = int(is_ambiguous.argmax())
            fix = "Give --data.decimal . or --data.decimal ," if table.path else "Convert the column to numbers."
            readings = f"{point_values[name][index]:g} or {comma_values[name][index]:g}"
            raise table.create_cell_error(name, index, f"could be {readings}. {fix}")


def has_common_unit(distinct_text: list[str]) -> bool:
    """Return whether every string is a number followed by the same unit, as in `12.5 kg`."""
    matches = [re.fullmatch(r"[-+]?\d[\d.,]*\s*(\D\S{0,9})", text) for text in distinct_text]
    return all(matches) and len({match[1] for match in matches if match}) == 1
