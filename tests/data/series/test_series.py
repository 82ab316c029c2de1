"""Reading series files: dialects, time columns, steps and splits."""

import gzip
from dataclasses import asdict
from functools import partial

import numpy as np
import pandas as pd
import pytest

from kanzoo import KanzooError
from kanzoo.data.series.source import SeriesSettings, SeriesSource, get_split_windows
from kanzoo.data.tables.source import TableSource

TIMES = pd.date_range("2024-03-12 18:00", periods=8, freq="6h")
VALUES = np.stack([np.arange(8) * 0.25 - 1, 1200.5 + np.arange(8)], axis=1)


def format_lines(time="%Y-%m-%d %H:%M:%S", number=str, separator=",", header=("date", "load", "temp")):
    rows = [
        header,
        *([timestamp.strftime(time), *map(number, row.tolist())] for timestamp, row in zip(TIMES, VALUES, strict=True)),
    ]
    return [separator.join(row) for row in rows]


def read_series(tmp_path, content, **options):
    (tmp_path / "series.csv").write_text("\n".join(content), encoding="utf-8", newline="")
    return SeriesSource(str(tmp_path / "series.csv"), **options).read_series()


def format_german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


FILE_VARIANTS = {
    "clean": format_lines(),
    "semicolons and decimal commas": format_lines("%d.%m.%Y %H:%M", format_german, ";"),
    "tabs": format_lines(separator="\t"),
    "quoted thousands": format_lines(number='"{:,}"'.format),
    "quoted decimal commas": format_lines(number=lambda value: f'"{value}"'.replace(".", ",")),
    "month first": format_lines("%m/%d/%Y %I:%M %p"),
    "day first, short year": format_lines("%d/%m/%y %H:%M"),
    "month names": format_lines("%d %b %Y %H:%M"),
    "spaces": format_lines(separator=" , "),
    "title": ["Plant 4; export", "", "Hourly,,", *format_lines()],
    "blank rows and columns": [f"{line},," for line in (*format_lines()[:3], ",,", *format_lines()[3:], ",,")],
    "windows": [f"{line}\r" for line in ("\ufeff" + format_lines()[0], *format_lines()[1:], "")],
    "newest first": [format_lines()[0], *format_lines()[:0:-1]],
    "units row": [format_lines()[0], ",kW,-", *format_lines()[1:]],
    "ticker rows": ["Price,load,temp", "Ticker,ABC,ABC", "date,,", *format_lines()[1:]],
    "date and time columns": format_lines("%d/%m/%Y,%H:%M:%S", header=("Date", "Time", "load", "temp")),
    "date and hour columns": format_lines("%Y-%m-%d,%H", header=("Date", "Hour", "load", "temp")),
    "time with dots": format_lines("%d/%m/%Y,%H.%M.%S", header=("Date", "Time", "load", "temp")),
    "calendar fields": format_lines("%Y,%m,%d,%H", header=("Year", "Month", "Day", "Hour", "load", "temp")),
    "row numbers": [f"{index - 1 if index else ''},{line}" for index, line in enumerate(format_lines())],
    "serial dates": [format_lines()[0], *(f"{45363.75 + index / 4},{a},{b}" for index, (a, b) in enumerate(VALUES))],
    "unnamed index": format_lines(header=("", "load", "temp")),
}


def assert_expected_series(series):
    assert series.columns == ["load", "temp"] and series.get_times(-7, 8) == list(TIMES)
    np.testing.assert_array_equal(series.values, VALUES)


@pytest.mark.parametrize("form", FILE_VARIANTS)
def test_read_series_gives_same_result_for_file_variants(tmp_path, form):
    assert_expected_series(read_series(tmp_path, FILE_VARIANTS[form]))


def test_read_series_supports_parquet_gzip_and_column_selection(tmp_path):
    pd.DataFrame(VALUES, TIMES, ["load", "temp"]).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress("\n".join(format_lines()).encode()))
    for name in ("a.parquet", "a.csv.gz"):
        assert_expected_series(SeriesSource(str(tmp_path / name)).read_series())
    shuffled = [",".join(["note", *line.upper().split(",")[::-1]]) for line in format_lines()]
    assert_expected_series(read_series(tmp_path, shuffled, columns=["load", "temp"]))


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (["2023-11-01", "2023-12-01", "2024-01-01", "2024-02-01"], "2024-03-01 00:00:00"),
        (["2023-11", "2023-12", "2024-01"], "2024-02-01 00:00:00"),
        (["2023-12-31", "2024-01-31", "2024-02-29"], "2024-03-31 00:00:00"),
        ([f"2024-03-{day:02}" for day in (4, 5, 6, 7, 8, 11, 12, 13, 14, 15)], "2024-03-18 00:00:00"),
        (["20240228", "20240229", "20240301"], "2024-03-02 00:00:00"),
        (["2024-03-31T00:00+01:00", "2024-03-31T01:00+01:00", "2024-03-31T03:00+02:00"], "2024-03-31 02:00:00+00:00"),
        ([f"2023-{month:02}-15" for month in range(1, 6)], "2023-06-15 00:00:00"),
        (["2022-11-30", "2022-12-30", "2023-01-30", "2023-02-28"], "2023-03-30 00:00:00"),
        (["2023-01-01", "2023-01-15", "2023-02-01", "2023-02-15"], "2023-03-01 00:00:00"),
        (["2020-07-01", "2021-07-01", "2022-07-01"], "2023-07-01 00:00:00"),
        (["1995-Q2", "1995-Q3", "1995-Q4"], "1996-01-01 00:00:00"),
        (["Q3 1995", "Q4 1995", "Q1 1996"], "1996-04-01 00:00:00"),
        (["1995M11", "1995M12", "1996M01"], "1996-02-01 00:00:00"),
        (["2020-W52", "2020-W53", "2021-W01"], "2021-01-11 00:00:00"),
        (["Nov-23", "Dec-23", "Jan-24"], "2024-02-01 00:00:00"),
        ([f"{year}{month:02}" for year in (1995, 1996) for month in range(1, 13)], "1997-01-01 00:00:00"),
        (["01/11/2023", "01/12/2023", "01/01/2024"], "2024-02-01 00:00:00"),
        (["24-01-30", "24-01-31", "24-02-01"], "2024-02-02 00:00:00"),
        (["2024-03-09T00:00-05:00", "2024-03-10T00:00-05:00", "2024-03-11T00:00-04:00"], "2024-03-12 00:00:00-04:00"),
        (["2024-03-09T05:00Z", "2024-03-10T05:00Z", "2024-03-11T04:00Z"], "2024-03-12 04:00:00+00:00"),
        ([f"2024-03-31 0{hour}:00" for hour in (0, 1, 3, 4)], "2024-03-31 05:00:00"),
        ([f"2024-11-03 0{hour}:00" for hour in (0, 1, 1, 2)], "2024-11-03 03:00:00"),
        (["1990", "1995", "2000"], "2005.0"),
        (["0.5", "1", "1.5"], "2.0"),
    ],
)
def test_get_times_continues_calendar_step(tmp_path, times, expected):
    assert str(read_series(tmp_path, ["time,x", *(f"{time},1" for time in times)]).get_times(1, 1)[0]) == expected


@pytest.mark.parametrize("header", ["TIME_PERIOD,x", "Jahr,x", "t,x"])
def test_read_series_orders_descending_years_under_any_name(tmp_path, header):
    series = read_series(tmp_path, [header, "2003,30", "2002,20", "2001,10"])
    assert series.values.tolist() == [[10], [20], [30]] and series.get_times(1, 1) == [2004]


def test_read_series_orders_repeated_local_times_by_file_order(tmp_path):
    times = pd.date_range("2024-10-27 01:00", periods=9, freq="30min", tz="Europe/Berlin")
    rows = [f"{time:%Y-%m-%d %H:%M},{index}" for index, time in enumerate(times)]
    for ordered_rows in (rows, rows[::-1]):
        assert read_series(tmp_path, ["date,x", *ordered_rows]).values[:, 0].tolist() == list(range(9))


def test_read_series_keeps_a_price_index_as_a_series(tmp_path):
    assert read_series(tmp_path, ["date,index", "2024-01-01,100", "2024-01-02,103", "2024-01-03,99"]).columns == [
        "index"
    ]


def test_read_series_continues_a_parquet_time_zone(tmp_path):
    times = pd.date_range("2024-03-05", periods=10, tz="America/New_York")
    pd.DataFrame({"date": times[:8], "x": 1.0}).to_parquet(tmp_path / "a.parquet")
    assert SeriesSource(str(tmp_path / "a.parquet")).read_series().get_times(1, 2) == list(times[8:])


def test_read_series_applies_the_saved_date_format(tmp_path):
    saved_schema = asdict(read_series(tmp_path, ["date,x", "13/01/2024,1", "14/01/2024,2"]).schema)
    (tmp_path / "new.csv").write_text("date,x\n01/02/2024,1\n02/02/2024,2\n03/02/2024,3")
    series = SeriesSource(str(tmp_path / "new.csv"), columns=["x"]).read_series(saved_schema)
    assert series.last_time == pd.Timestamp("2024-02-03")


def test_read_series_numbers_rows_without_time_column(tmp_path):
    series = read_series(tmp_path, ["x", "1.5", "2", "3"])
    assert series.values.tolist() == [[1.5], [2], [3]] and series.get_times(1, 1) == [3]


def replace_line(line, text):
    return [text if number == line else old for number, old in enumerate(format_lines(), 1)]


AMBIGUOUS_DATES = ["date,x", "01/02/2024,1", "01/03/2024,2", "01/04/2024,3"]
AMBIGUOUS_NUMBERS = ["t;x", "1;1,234", "2;5,678"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (replace_line(4, ""), "line 5: there is a gap"),
        (replace_line(3, ""), "line 4: there is a gap"),
        (["t,x", "1,0", "2,0", "4,0", "5,0"], "line 4: there is a gap"),
        (["date,x", *(f"2023-{month:02}-01,0" for month in range(1, 13) if month != 10)], "line 11: there is a gap"),
        (["date,x", *(f"2024-03-30 0{hour}:00,0" for hour in (0, 1, 3, 4))], "line 4: there is a gap"),
        (["Jahr,x", "2009,1", "2008,5", "2007,2", "2004,7"], "line 4: there is a gap"),
        (["week,x", "3,5", "2,1", "1,7"], "'week' changes in even steps but not in ascending order"),
        (
            ["Monat,x", "Mai 2020,1", "Juni 2020,5", "Juli 2020,2"],
            "line 2: 'Monat' holds 'Mai 2020', which is not a date",
        ),
        (replace_line(4, format_lines()[2]), "lines 3 and 4: the time 2024-03-13 00:00:00 appears twice"),
        (
            replace_line(6, format_lines()[5].replace(",0.0,", ",n/a,")),
            "line 6: 'load' holds 'n/a', which is a missing value",
        ),
        (replace_line(6, format_lines()[5].replace(",0.0,", ",inf,")), "line 6: 'load' holds 'inf'"),
        (
            replace_line(6, format_lines()[5].replace(",0.0,", ",,")),
            "line 6: 'load' holds '', which is a missing value",
        ),
        (replace_line(6, format_lines()[5] + ",7"), "line 6: there is a cell in column 4"),
        (replace_line(9, "Source,1,2"), "line 9: 'date' holds 'Source', which is not a date"),
        (AMBIGUOUS_DATES, "line 2: .*'01/02/2024', which is ambiguous: 2024-02-01 or 2024-01-02"),
        (AMBIGUOUS_NUMBERS, "line 2: 'x' holds '1,234', which could be 1234 or 1.234"),
        (format_lines()[1:], "add a header row"),
        (format_lines(header=("date", "x", "x")), "two columns named 'x'"),
        (format_lines()[:1], "has only a header"),
        ([], "is empty"),
    ],
)
def test_read_series_error_names_line_or_cause(tmp_path, content, message):
    with pytest.raises(KanzooError, match=message):
        read_series(tmp_path, content)


def test_read_series_options_resolve_ambiguity(tmp_path):
    days = [
        str(read_series(tmp_path, AMBIGUOUS_DATES, day_first=first).get_times(1, 1)[0].date())
        for first in (True, False)
    ]
    assert days == ["2024-05-01", "2024-01-05"]
    assert [read_series(tmp_path, AMBIGUOUS_NUMBERS, decimal=mark).values[0, 0] for mark in ",."] == [1.234, 1234]


def test_read_series_checks_decimal_mark_before_reading():
    for reading in (
        SeriesSource("absent.csv", decimal=";").read_series,
        partial(TableSource(decimal=";").read_cells, "absent"),
    ):
        with pytest.raises(KanzooError, match=r"data\.decimal"):
            reading()


def test_get_split_windows_keeps_targets_inside_split():
    values, rows = np.arange(100)[:, None], SeriesSettings().compute_split_sizes(100)
    assert rows == [70, 10, 20] and SeriesSettings(split=[50, 20, 10]).compute_split_sizes(100) == [50, 20, 10]
    targets = [
        np.unique(get_split_windows(values, rows, split, 8, 4)[:, 8:]) for split in ("train", "validation", "test")
    ]
    assert [(indices[0], indices[-1]) for indices in targets] == [(8, 69), (70, 79), (80, 99)]
    with pytest.raises(KanzooError, match=r"validation part has 10 rows.*needs 11"):
        get_split_windows(values, rows, "validation", 8, 11)
    with pytest.raises(KanzooError, match="sum to at most the series' 100"):
        SeriesSettings(split=[80, 20, 10]).compute_split_sizes(100)
