"""Splits timestamps into the text of the date, the time of day and the UTC offset."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kanzoo.data.tables.cells import RawTable, factorize_text, match_pattern

# A timestamp is split at its first colon, since a long column has few distinct strings on either side.
_DATE_AND_HOUR = re.compile(r"(?is)(?P<date>.*?)[ t,_]+(?P<hour>[012]?\d)")
# Some formats put the year after the time, as in `Thu Mar 25 10:00:00 2021`.
_AFTER_HOUR_PATTERN = (
    r"(?i)^(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?(?: ?(?P<meridiem>[ap]m))?"
    r" ?(?P<zone>(?:z|utc|gmt)?(?:(?P<offset_hours>[-+]\d\d):?(?P<offset_minutes>\d\d)?)?) ?(?P<year>\d{4})?$"
)
_MICROSECONDS_PER_SECOND = 1_000_000


class TimestampParts(NamedTuple):
    """Row `i` has the date `distinct_dates[date_codes[i]]`. An offset is NaT in a row that has none."""

    date_codes: np.ndarray
    distinct_dates: list[str]
    times_of_day: np.ndarray
    offsets: np.ndarray | None


def remove_time(text: str) -> str:
    """Return the date part of one timestamp."""
    before_colon, colon, after_colon = text.partition(":")
    match = _DATE_AND_HOUR.fullmatch(before_colon)
    return match["date"] + "".join(re.findall(r" \d{4}$", after_colon)) if colon and match else text


def split_timestamps(table: RawTable, name: str, text: pa.ChunkedArray) -> TimestampParts:
    """Split each cell of the column `name`. A cell without a time is at midnight."""
    # Eurostat writes a missing value as a colon.
    has_time = np.asarray(pc.match_substring(text, ":")) & np.asarray(pc.greater(pc.binary_length(text), 3))
    if not has_time.any():
        return TimestampParts(*factorize_text(text), np.zeros(len(text), "timedelta64[us]"), None)
    if not has_time.all():
        text = pc.if_else(has_time, text, pc.replace_substring_regex(text, "^:*(.*)$", r"\1 0:00"))
    halves = pc.split_pattern(text, ":", max_splits=1)
    head_codes, heads = factorize_text(pc.list_element(halves, 0))
    tail_codes, tails = factorize_text(pc.list_element(halves, 1))
    head_matches = [_DATE_AND_HOUR.fullmatch(head) for head in heads]
    tail_groups = pc.extract_regex(pa.array(tails), _AFTER_HOUR_PATTERN)
    is_invalid_head = np.array([match is None for match in head_matches])
    is_invalid = is_invalid_head[head_codes] | np.asarray(tail_groups.is_null())[tail_codes]
    if is_invalid.any():
        problem = "is not a date and a time. Write it as 2024-01-31 13:00, with a time zone as +01:00."
        raise table.create_cell_error(name, int(is_invalid.argmax()), problem)

    def get_tail_numbers(group: str) -> np.ndarray:
        digits = pc.replace_substring(tail_groups.field(group), ",", ".")
        return np.asarray(pc.if_else(pc.equal(digits, ""), "0", digits).cast(pa.float64()))[tail_codes]

    def match_tails(group: str, pattern: str) -> np.ndarray:
        return match_pattern(tail_groups.field(group), pattern)[tail_codes]

    hours = np.array([int(match["hour"]) for match in head_matches if match])[head_codes]
    hours = np.where(match_tails("meridiem", "."), hours % 12, hours) + 12 * match_tails("meridiem", "[pP]")
    seconds = 3600 * hours + 60 * get_tail_numbers("minute") + get_tail_numbers("second")
    offsets, has_offset = None, match_tails("zone", ".")
    if has_offset.any():
        offset_hours = get_tail_numbers("offset_hours")
        offset_minutes = 60 * offset_hours + np.copysign(get_tail_numbers("offset_minutes"), offset_hours)
        offsets = np.where(has_offset, _to_timedelta(60 * offset_minutes), np.timedelta64("NaT", "us"))
    date_text = pa.chunked_array([[match["date"] for match in head_matches if match]], pa.string())
    if match_tails("year", ".").any():
        years = tail_groups.field("year").take(tail_codes)
        date_codes, dates = factorize_text(pc.binary_join_element_wise(date_text.take(head_codes), years, " "))
        return TimestampParts(date_codes, dates, _to_timedelta(seconds), offsets)
    date_codes, dates = factorize_text(date_text)
    return TimestampParts(date_codes[head_codes], dates, _to_timedelta(seconds), offsets)


def _to_timedelta(seconds: np.ndarray) -> np.ndarray:
    return np.round(seconds * _MICROSECONDS_PER_SECOND).astype("timedelta64[us]")
