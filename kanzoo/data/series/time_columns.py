"""Finds the time column of a series from its values, and puts the rows in time order."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kanzoo.data.series.time_steps import DAYLIGHT_SAVING_ZONES, STEP_TOLERANCE, Step, find_step, is_evenly_spaced
from kanzoo.data.tables.cells import RawTable, match_pattern, to_text
from kanzoo.data.tables.dates import is_numeric_date, parse_dates
from kanzoo.data.tables.numbers import parse_numbers
from kanzoo.data.tables.schema import Schema, infer_column_type, parse_table
from kanzoo.errors import KanzooError

_TIME_NAMES = ("date", "datetime", "day", "month", "step", "t", "time", "timestamp", "year")
_INDEX_NAMES = ("", "index", "unnamed: 0")
_CALENDAR_FIELDS = ("year", "month", "day", "hour", "minute")
_TIME_OF_DAY_PATTERN = r"(?i)^[012]?\d(:[0-5]\d(:[0-5]\d([.,]\d+)?)?( ?[ap]m)?|\.[0-5]\d\.[0-5]\d)$"
_YEAR_RANGE = 1000, 2300
_SAMPLE_SIZE = 1000
# In a wide table, the search covers this many columns on each side, and those that are named like a time.
_EDGE_COLUMN_COUNT = 20


@dataclass(frozen=True)
class TimeAxis:
    """The times of a series.

    Args:
        order: The row indices from the oldest time to the newest.
        last_time: The newest time.
        step: What is added to a time to get the next one.
        date_format: The format of the dates, if they were text.
    """

    order: np.ndarray
    last_time: float | pd.Timestamp
    step: Step
    date_format: str | None = None


def find_time_columns(table: RawTable, value_names: list[str], time_name: str | None) -> list[str]:
    """Return the columns that together give each row's time, or none if the rows are steps in file order.

    Args:
        table: The series.
        value_names: Columns that are known to be series.
        time_name: The time column that the user gave.
    """
    excluded_names, column_count = set(value_names), table.cells.shape[1]
    names = [
        name
        for index, name in enumerate(table.cells)
        if name not in excluded_names
        and (min(index, column_count - 1 - index) < _EDGE_COLUMN_COUNT or name.lower() in _TIME_NAMES)
    ]
    if time_name is None:
        time_name = next((name for name in names if _holds_dates(table, name)), None)
    if time_name is not None and _holds_dates(table, time_name):
        clock_names = [name for name in names if match_pattern(_get_sample(table, name), _TIME_OF_DAY_PATTERN).all()]
        clock_names += [name for name in names if name.lower() == "hour"]
        return [time_name, *clock_names[:1]] if table.cells[time_name].duplicated().any() else [time_name]
    by_field = {name.lower(): name for name in names}
    field_count = next(
        (index for index, field in enumerate(_CALENDAR_FIELDS) if field not in by_field), len(_CALENDAR_FIELDS)
    )
    if field_count > 1 and time_name in (None, by_field["year"]) and table.cells[by_field["year"]].duplicated().any():
        return [by_field[field] for field in _CALENDAR_FIELDS[:field_count]]
    time_name = time_name if time_name is not None else _find_numeric_time_column(table, names)
    return [] if time_name is None else [time_name]


def _get_sample(table: RawTable, name: str) -> pa.ChunkedArray:
    return to_text(table.cells[name].iloc[:_SAMPLE_SIZE])


def _holds_dates(table: RawTable, name: str) -> bool:
    head = table.cells[[name]].iloc[:_SAMPLE_SIZE]
    if head[name].dtype.kind == "M":
        return True
    text = to_text(head[name])
    # 199501, 199502, ... are months only if December is followed by January, and not by 199513.
    if len(text) > 12 and all(is_numeric_date(cell.as_py(), "%Y%m") for cell in text):
        return True
    return infer_column_type(RawTable(head.astype("string"), table.path), name) == "date"


def _find_numeric_time_column(table: RawTable, names: list[str]) -> str | None:
    """Return the column of years, the one named like a time, or a first column that counts in even steps."""
    counters = {}
    for name in names:
        text = _get_sample(table, name)
        numbers = pd.Index(min((parse_numbers(text, mark) for mark in ".,"), key=lambda values: np.isinf(values).sum()))
        if not np.isfinite(numbers).all():
            if len(pc.unique(text)) == len(text) and match_pattern(text, r"\b(19|20)\d\d\b").all():
                return name  # Dates in an unknown format: parsing reports them.
        elif len(numbers) > 2 and numbers.is_unique and _is_counter(numbers):
            counters[name] = numbers
    years = [name for name, numbers in counters.items() if _is_year(numbers)]
    named = [name for name in names if name.lower() in _TIME_NAMES]
    if years or named:
        return min([*named, *years], key=lambda name: name not in counters)
    leading_name = next((name for name in table.cells if name.lower() not in _INDEX_NAMES), None)
    for name, numbers in counters.items():
        if name.lower() not in _INDEX_NAMES and not numbers.is_monotonic_increasing and table.cells.shape[1] > 1:
            raise KanzooError(
                f"{table.path}: {name!r} changes in even steps but not in ascending order, so the time order is "
                "unclear. Give it as --data.time_column if it is the time, or else list the series in --data.columns."
            )
    if leading_name in counters and sum(name.lower() not in _INDEX_NAMES for name in table.cells) > 1:
        return leading_name
    return next((name for name in names if name.lower() in _INDEX_NAMES), None)


def _is_counter(numbers: pd.Index) -> bool:
    """Return whether nearly all steps are equal, or most steps of sorted years. Gaps are reported later as errors."""
    differences = np.diff(numbers.sort_values())
    tolerance = STEP_TOLERANCE if _is_year(numbers) and (numbers % 1 != 0).any() else 1e-6
    is_sorted = numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing
    min_fraction = 0.5 if _is_year(numbers) and is_sorted and np.median(differences) == 1 else 0.9
    return np.isclose(differences, np.median(differences), tolerance, 0).mean() >= min_fraction


def _is_year(numbers: pd.Index) -> bool:
    return _YEAR_RANGE[0] <= numbers.min() and numbers.max() <= _YEAR_RANGE[1]


def is_index_column(table: RawTable, name: str) -> bool:
    """Return whether the column holds the row numbers that pandas and R write. A price index does not."""
    if name.lower() not in _INDEX_NAMES:
        return False
    return name == "" or bool((np.abs(np.diff(parse_numbers(_get_sample(table, name), "."))) == 1).all())


def read_time_axis(
    table: RawTable, names: list[str], schema: Schema, decimal: str | None, day_first: bool | None
) -> TimeAxis:
    """Parse the time columns `names`, and require their times to be distinct and evenly spaced."""
    date_format, offsets = None, None
    if table.cells[names[0]].dtype.kind == "M" and len(names) == 1:
        times = pd.DatetimeIndex(table.cells[names[0]])
    elif _holds_dates(table, names[0]) or (len(names) == 1 and infer_column_type(table, names[0]) == "category"):
        dates = parse_dates(
            table,
            names[0],
            _join_date_and_time(table, names),
            day_first,
            schema.date_formats.get(names[0]),
            is_plausible=lambda times: is_evenly_spaced(pd.DatetimeIndex(times)),
        )
        times, date_format, offsets = pd.DatetimeIndex(dates.local_times), dates.date_format, dates.offsets
    else:
        number_schema = Schema(dict.fromkeys(names, "number"), {}, schema.decimal, schema.delimiter)
        numbers, _ = parse_table(table.select_columns(names), number_schema, decimal=decimal)
        times = _combine_calendar_fields(numbers) if len(names) > 1 else pd.Index(numbers[names[0]])
    if times.hasnans:
        raise table.create_cell_error(names[0], int(times.isna().argmax()), "is not a time. Fill in the row's time.")
    return _order_times(table, times, offsets, date_format)


def _join_date_and_time(table: RawTable, names: list[str]) -> pa.ChunkedArray:
    date_text = to_text(table.cells[names[0]])
    if len(names) == 1:
        return date_text
    # A workbook's dates have a time of midnight.
    date_text = pc.replace_substring_regex(date_text, " 00:00:00(\\.0+)?$", "")
    time_text = pc.replace_substring_regex(to_text(table.cells[names[1]]), r"^(\d+)\.(\d+)\.", r"\1:\2:")
    time_text = pc.replace_substring_regex(time_text, r"^(\d+)$", r"\1:00")
    return pc.binary_join_element_wise(date_text, time_text, pa.scalar(" ", date_text.type))


def _combine_calendar_fields(numbers: pd.DataFrame) -> pd.DatetimeIndex:
    fields = {"day": 1} | {name.lower(): column for name, column in numbers.items()}
    return pd.DatetimeIndex(pd.to_datetime(pd.DataFrame(fields), errors="coerce"))


def _order_times(table: RawTable, times: pd.Index, offsets: np.ndarray | None, date_format: str | None) -> TimeAxis:
    failures = []
    for spaced_times, written_times in _iterate_clock_readings(times, offsets):
        order = np.argsort(spaced_times, kind="stable")
        step, irregular_indices = find_step(spaced_times[order])
        if len(irregular_indices) == 0:
            return TimeAxis(order, written_times[order[-1]], step, date_format)
        failures.append(order[np.stack([irregular_indices - 1, irregular_indices], axis=1)])
    previous_row, row = min(failures, key=len)[0]
    if times[previous_row] == times[row]:
        lines = table.cells.index[[previous_row, row]]
        raise KanzooError(f"{table.path}, lines {lines[0]} and {lines[1]}: the time {times[row]} appears twice.")
    raise KanzooError(
        f"{table.format_location(row)}: there is a gap or an uneven step between {times[previous_row]} and "
        f"{times[row]}. Fill it, or resample the series."
    )


def _iterate_clock_readings(times: pd.Index, offsets: np.ndarray | None) -> Iterator[tuple[pd.Index, pd.Index]]:
    """Yield the clocks on which the times may be evenly spaced, each with the times that a forecast continues.

    Across a daylight-saving change, an hourly series is even in UTC, and a daily series is even in local time.
    """
    if offsets is not None:
        utc_times = (times - offsets).tz_localize("UTC")
        last_zone = timezone(pd.Timedelta(offsets[utc_times.argmax()]).to_pytimedelta())
        yield times, times.tz_localize(last_zone)
        yield utc_times, utc_times
    else:
        yield times, times
    if not isinstance(times, pd.DatetimeIndex) or (times == times.normalize()).all():
        return
    is_descending = times[0] > times[-1]
    for zone in DAYLIGHT_SAVING_ZONES:
        if offsets is None and times.tz is None:
            # Of the two rows with a repeated local time, the earlier one is in daylight-saving time.
            is_daylight_saving = ~times.duplicated(keep="last" if is_descending else "first")
            zoned_times = times.tz_localize(zone, ambiguous=is_daylight_saving, nonexistent="NaT")
            if not zoned_times.hasnans:
                yield zoned_times.tz_convert("UTC"), times
        written_times = utc_times if offsets is not None else times
        instants = written_times if written_times.tz else written_times.tz_localize("UTC")
        yield instants.tz_convert(zone).tz_localize(None), written_times
