"""Parses dates and times, with one date format for a whole column."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa

from kanzoo.data.tables.cells import RawTable, find_missing
from kanzoo.data.tables.timestamps import remove_time, split_timestamps

_MAX_TIMESTAMP_LENGTH = 60
_IGNORED_WORDS = re.compile(r"(mon|tues?|wed|wednes|thu|thurs|fri|sat|satur|sun)(day)?|st|nd|rd|th|of|at")
_MONTH_NAME = re.compile(r"(jan|febr)uary|march|april|june|july|august|sept|(septem|octo|novem|decem)ber")

# `strptime` formats for the fields of a date, joined by spaces. `%q` is a quarter.
_DAY_FIRST_FORMATS = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST_FORMATS = ("%m %d %Y", "%m %d %y")
_YEAR_FIRST_FORMAT = "%y %m %d"
_FORMATS = (
    *("%Y %m %d", *_DAY_FIRST_FORMATS, *_MONTH_FIRST_FORMATS, _YEAR_FIRST_FORMAT),
    *("%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y", "%Y %b %d"),
    *("%Y %m", "%m %Y", "%Y m %m", "%b %Y", "%Y %b", "%b %y", "%Y q %q", "q %q %Y", "%G w %V"),
)
# Dates that are also numbers, which only a column that is expected to hold dates is parsed as.
SERIAL_FORMAT = "serial"
_NUMERIC_FORMATS = {"%Y%m%d": r"(19|20)\d{6}", "%Y%m": r"(19|20)\d{4}", SERIAL_FORMAT: r"[1-7]\d{4}(\.\d+)?"}
_SERIAL_ORIGIN = np.datetime64("1899-12-30", "us")
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class ParsedDates:
    """A column of dates.

    Args:
        local_times: `datetime64[us]` values as written, with NaT for a missing value.
        offsets: `timedelta64[us]` offsets from UTC, if the text has them.
        date_format: The format of the date part, such as `%d/%m/%Y`.
    """

    local_times: np.ndarray
    offsets: np.ndarray | None
    date_format: str

    def to_utc(self) -> np.ndarray:
        return self.local_times if self.offsets is None else self.local_times - self.offsets


def is_date(text: str) -> bool:
    """Return whether `text` is a date in some format. `18-25` and `Market 3` are not."""
    if len(text) > _MAX_TIMESTAMP_LENGTH or not re.search(r"\d\d", text):
        return False
    dates = (_parse_date(remove_time(text), date_format) for date_format in _FORMATS)
    return any(date is not None and date >= np.datetime64("1600") for date in dates)


def is_numeric_date(text: str, date_format: str) -> bool:
    """Return whether `text` is a date such as `20240131` or the spreadsheet serial number `45322`."""
    return _parse_date(text, date_format) is not None


def _parse_date(text: str, date_format: str) -> np.datetime64 | None:
    if date_format in _NUMERIC_FORMATS:
        if not re.fullmatch(_NUMERIC_FORMATS[date_format], text):
            return None
        if date_format == SERIAL_FORMAT:
            return _SERIAL_ORIGIN + np.timedelta64(round(float(text) * _SECONDS_PER_DAY), "s")
    # `Mar-21` is a month and a year in spreadsheets, but `Mar 21` could be a day.
    if date_format == "%b %y" and not re.search("[-']", text):
        return None
    words = [word for word in re.findall(r"\d+|[^\W\d_]+", text.lower()) if not _IGNORED_WORDS.fullmatch(word)]
    fields = [word[:3] if _MONTH_NAME.fullmatch(word) else word for word in words]
    directives = date_format.split()
    if len(fields) != len(directives):
        return None
    try:
        if "%q" in directives:
            index = directives.index("%q")
            fields[index], directives[index] = str(3 * int(fields[index]) - 2), "%m"
        if "%V" in directives:
            fields, directives = [*fields, "1"], [*directives, "%u"]
        return np.datetime64(datetime.strptime(" ".join(fields), " ".join(directives)), "us")
    except ValueError:
        return None


def parse_dates(
    table: RawTable,
    name: str,
    text: pa.ChunkedArray,
    day_first: bool | None = None,
    saved_format: str | None = None,
    is_plausible: Callable[[np.ndarray], bool] | None = None,
) -> ParsedDates:
    """Parse a column in the one date format that fits all its cells.

    If several formats fit and give different dates, `day_first`, `saved_format` and `is_plausible` decide, in
    that order. If none of them does, the error shows two readings.

    Args:
        table: The table that errors refer to.
        name: The column's name.
        text: The column's cells.
        day_first: Whether the day comes before the month.
        saved_format: The format of a fitted model's schema.
        is_plausible: Returns whether the local times of a reading are as the caller expects.
    """
    codes, distinct_text, times_of_day, offsets = split_timestamps(table, name, text)
    is_missing = find_missing(pa.chunked_array([distinct_text], pa.string()))
    present_text = [cell for cell, missing in zip(distinct_text, is_missing, strict=True) if not missing]

    if not present_text:
        return ParsedDates(np.full(len(text), np.datetime64("NaT", "us")), None, saved_format or "%Y-%m-%d")

    def create_error(cell: str, problem: str) -> Exception:
        return table.create_cell_error(name, int((codes == distinct_text.index(cell)).argmax()), problem)

    def compute_times(present_dates: np.ndarray) -> np.ndarray:
        dates = np.full(len(distinct_text), np.datetime64("NaT", "us"))
        dates[~is_missing] = present_dates
        return dates[codes] + times_of_day

    readings = _read_in_each_format(present_text, day_first, create_error)
    if saved_format in readings:
        readings = {saved_format: readings[saved_format]}
    if is_plausible is not None and len(readings) > 1:
        readings = {key: dates for key, dates in readings.items() if is_plausible(compute_times(dates))} or readings
    date_format, dates = _select_reading(readings, present_text, create_error, has_option=table.path is not None)
    if offsets is not None and (lacks_offset := np.isnat(offsets) & ~is_missing[codes]).any():
        raise table.create_cell_error(name, int(lacks_offset.argmax()), "has no UTC offset, unlike other cells.")
    return ParsedDates(compute_times(dates), offsets, date_format)


def _read_in_each_format(
    distinct_text: list[str], day_first: bool | None, create_error: Callable[[str, str], Exception]
) -> dict[str, np.ndarray]:
    """Return the dates under each format that fits every string. The keys have the text's own separator."""
    excluded = {
        None: (),
        True: (*_MONTH_FIRST_FORMATS, _YEAR_FIRST_FORMAT),
        False: (*_DAY_FIRST_FORMATS, _YEAR_FIRST_FORMAT),
    }[day_first]
    separator = next(iter(re.findall(r"[-/.]", distinct_text[0])), " ")
    readings, longest_prefix = {}, 0
    for date_format in (*_FORMATS, *_NUMERIC_FORMATS):
        dates = []
        for text in distinct_text:
            if date_format in excluded or (date := _parse_date(text, date_format)) is None:
                break
            dates.append(date)
        longest_prefix = max(longest_prefix, len(dates))
        if len(dates) == len(distinct_text):
            readings[date_format.replace(" ", separator)] = np.array(dates)
    if not readings:
        reference = f" in the format of {distinct_text[0]!r}" if longest_prefix else ""
        option = "" if day_first is None else f" with --data.day_first {str(day_first).lower()}"
        raise create_error(distinct_text[longest_prefix], f"is not a date{reference}{option}.")
    return readings


def _select_reading(
    readings: dict[str, np.ndarray],
    distinct_text: list[str],
    create_error: Callable[[str, str], Exception],
    has_option: bool,
) -> tuple[str, np.ndarray]:
    """Return the format and the dates that all `readings` agree on, or raise an error that shows two of them."""
    (date_format, dates), *alternatives = readings.items()
    for other_format, other_dates in alternatives:
        # Most dates such as 25/03/21 are also valid with the year first. That reading counts only if it spans far
        # less time, since taking days for years spreads the dates over decades.
        if other_format.startswith("%y") and 3 * np.ptp(other_dates) >= np.ptp(dates):
            continue
        if (is_different := dates != other_dates).any():
            index = int(is_different.argmax())
            first, second = (reading[index].astype("datetime64[D]") for reading in (dates, other_dates))
            fix = "Give --data.day_first true or false, or write" if has_option else "Write"
            raise create_error(distinct_text[index], f"is ambiguous: {first} or {second}. {fix} dates as YYYY-MM-DD.")
    # Two-digit years from 69 are read as 19xx, and the others as 20xx.
    if "%y" in date_format and dates.min() < np.datetime64("2000") and dates.max() >= np.datetime64("2050"):
        raise create_error(distinct_text[dates.argmax()], "has an ambiguous century. Write four-digit years.")
    return date_format, dates


def convert_to_days(column: pd.Series) -> pd.Series:
    """Return dates as days since 1970-01-01 in UTC, and durations as days."""
    times = column.dt.tz_convert(None) if isinstance(column.dtype, pd.DatetimeTZDtype) else column
    durations = times.to_numpy() - np.datetime64(0, "D") if times.dtype.kind == "M" else times.to_numpy()
    return pd.Series(durations / np.timedelta64(1, "D"), column.index, name=column.name)
