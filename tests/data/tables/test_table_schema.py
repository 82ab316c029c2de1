"""Reading table files, inferring their schema, and holding out rows."""

import csv
import gzip
import io
from unittest import mock

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kanzoo import KanzooError
from kanzoo.data.scaling import is_constant
from kanzoo.data.tables import csv_blocks, files, limits
from kanzoo.data.tables.cells import RawTable
from kanzoo.data.tables.holdout import select_held_out_rows, select_version_1_rows
from kanzoo.data.tables.schema import Schema, parse_table
from kanzoo.data.tables.source import TableSource

ROWS = [f"{index},{index / 4},ok" for index in range(30)]


def parse_column(cells, name="x", schema=None, **options):
    table = RawTable(pd.DataFrame({name: cells}, range(2, len(cells) + 2), dtype=str), "t.csv", ",")
    return parse_table(table, schema or Schema(), **options)[0][name]


def read_lines(directory, lines):
    (directory / "t.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return TableSource().read_cells(str(directory / "t.csv"))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["(1.5)", "2.5-", "-$1,200.5", "$-3", "\u22124e\u22121", "12%"], [-1.5, -2.5, -1200.5, -3, -0.4, 0.12]),
        (["1.234,5 €", "1\u00a0000", "-0,25"], [1234.5, 1000, -0.25]),
        (["1", "..", "?", ":", "#REF!", "", "NaN", "2"], [1, *[np.nan] * 6, 2]),
    ],
)
def test_parse_table_reads_displayed_numbers(cells, expected):
    np.testing.assert_array_equal(parse_column(cells), expected)


@given(st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=20), st.sampled_from([",.", ".,", " ,", "'."]))
def test_parse_table_inverts_number_formatting(values, marks):
    cells = [f"{value:,.2f}".translate(str.maketrans(",.", marks)) for value in values]
    assert parse_column(cells).tolist() == [float(f"{value:.2f}") for value in values]


@given(
    st.lists(st.datetimes(pd.Timestamp("1700-01-01"), pd.Timestamp("2200-01-01")), max_size=10),
    st.sampled_from(["%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%Y-%m-%dT%H:%M", "%a %b %d %H:%M:00 %Y"]),
)
def test_parse_table_uses_one_date_format_for_a_whole_column(times, date_format):
    # Only the last date is sure to show the order of day and month.
    times = [time.replace(second=0, microsecond=0) for time in [*times, pd.Timestamp("2021-03-25")]]
    assert parse_column([time.strftime(date_format) for time in times]).tolist() == times


@pytest.mark.parametrize(
    "date_format", ["%d.%m.%y", "%d-%b-%Y", "%A, %B %d, %Y", "%d%b%Y", "%Y%m%d", "%Y-%m", "%m/%Y", "%b %Y"]
)
def test_parse_table_reads_date_spellings(date_format):
    days = pd.to_datetime(["2021-03-25", "2021-09-14", "2022-01-30"])
    expected = days if "%d" in date_format else days.to_period("M").to_timestamp()
    assert parse_column(days.strftime(date_format).tolist()).tolist() == expected.tolist()


def test_parse_table_reads_sentinel_serial_and_offset_dates():
    assert parse_column(["2020-01-02", "2999-01-01", "9999-12-31"]).dt.year.tolist() == [2020, 2999, 9999]
    assert parse_column(["45292", "45293.5"], "Order Date").astype(str).tolist()[1] == "2024-01-02 12:00:00"
    assert parse_column(["45292", "45293"], "price").tolist() == [45292, 45293]
    assert parse_column(["2024-01-01 00:00-03:30"]).tolist() == [pd.Timestamp("2024-01-01 03:30")]


@pytest.mark.parametrize(
    "labels",
    [["18-25", "26-35"], ["Market 3", "Decor 12"], ["1.2.3", "2.0.1"], ["10.0.12.3", "10.1.11.4"], ["1", "2", "5+"]],
    ids=str,
)
def test_parse_table_keeps_labels_as_categories(labels):
    assert parse_column(labels * 3).tolist() == labels * 3


def test_parse_table_merges_spellings_of_an_integer_category():
    assert parse_column(["2", "2.0", "1.10", "1.1", "X"]).tolist() == ["2", "2", "1.10", "1.1", "X"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["03/04/2023", "01/02/2023", "12/11/2023"], "line 2: .* ambiguous: 2023-04-03 or 2023-03-04"),
        (["25/03/2023", "03/25/2023"], "line 3: .* not a date in the format of '25/03/2023'"),
        (["2023-05-03 00:00:00", "25/03/2023"], "line 3: .* not a date in the format"),
        (["25/03/65", "25/03/85"], "ambiguous century"),
        (["2024-01-01 00:00Z", "2024-01-01 01:00"], "line 3: .* no UTC offset"),
        ([*map(str, range(12)), *["suppressed"] * 12], "line 14: 'x' holds 'suppressed', which is not a number"),
        ([f"{index}.5{'' if index % 3 else ' p'}" for index in range(30)], "line 2: 'x' holds '0.5 p'"),
        ([f"{index / 2} kg" for index in range(40)], "line 2: 'x' holds '0.0 kg', which is not a number"),
    ],
)
def test_parse_table_names_the_unreadable_cell(cells, message):
    with pytest.raises(KanzooError, match=message):
        parse_column(cells)


def test_parse_table_lets_the_schema_decide_only_what_is_ambiguous():
    schema = Schema({"x": "number"}, decimal=",", delimiter=",")
    assert [parse_column([cell], schema=schema).item() for cell in ("1,234", "1.5")] == [1.234, 1.5]
    schema = Schema({"x": "date"}, {"x": "%d/%m/%Y"})
    assert [parse_column([cell], schema=schema).item().month for cell in ("01/02/2024", "01/13/2024")] == [2, 1]


@pytest.mark.parametrize(
    ("lines", "skipped_lines"),
    [
        (["a,b,note", "m,kg,", *ROWS], [2]),
        (["a,b,note", "[m],-,text", *ROWS, "435,108.75,Total"], [2, 33]),
        (["Station,Oslo,north", "Source,NVE,2024", "", "a,b,note", *ROWS], []),
        (["# made by x, y, z", "a,b,note", *ROWS], []),
        (["sep=,", "a,b,note", *ROWS], []),
        (["a,b,note", *(row.replace("ok", "x;y|z") for row in ROWS)], []),
        (["a,b,note", *(row.replace("ok", ' "two\nlines, ""quoted""" ') for row in ROWS)], []),
        (["a,b,note", *(row.removesuffix(",ok") if row.startswith("7") else row for row in ROWS)], []),
    ],
)
def test_read_table_finds_the_data_rows(tmp_path, lines, skipped_lines):
    table = read_lines(tmp_path, lines)
    assert list(table.cells) == ["a", "b", "note"] and table.skipped_lines == skipped_lines
    assert table.cells.a.tolist() == [str(index) for index in range(30)]


@given(st.lists(st.text('a1 ,"\né', max_size=6), min_size=1, max_size=20), st.integers(1, 80))
def test_iterate_csv_blocks_matches_the_written_cells_at_any_block_length(notes, block_length):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(["row", f"x{note}"] for note in notes)
    file.seek(0)
    with mock.patch.multiple(csv_blocks, _BLOCK_LENGTH=block_length, _BLOCK_LENGTH_PER_COLUMN=0):
        blocks = list(csv_blocks.iterate_csv_blocks(file, ",", "t.csv"))
    assert [cell for block in blocks for cell in block.cells["1"].to_pylist()] == [f"x{note}" for note in notes]
    line_numbers = np.cumsum([1, *(1 + note.count("\n") for note in notes[:-1])])
    assert np.concatenate([block.line_numbers for block in blocks]).tolist() == line_numbers.tolist()


def test_read_table_keeps_a_first_data_row_that_has_words(tmp_path):
    assert len(read_lines(tmp_path, ["a,b,note", "pending,pending,ok", *ROWS]).cells) == 31
    assert len(read_lines(tmp_path, ["id,a,b,note", "S0,ND,ND,", *(f"S1{row[0]},{row}" for row in ROWS)]).cells) == 31


@pytest.mark.parametrize("later_note", ["ok", '"quoted, too"', 'a 5"'])
@pytest.mark.parametrize("delimiter", ",\t")
def test_read_table_names_the_line_of_an_unclosed_quote(tmp_path, later_note, delimiter):
    notes = {5: '"as new', 9: later_note}
    rows = [row.replace(",", delimiter).replace("ok", notes.get(index, "ok")) for index, row in enumerate(ROWS)]
    with pytest.raises(KanzooError, match="line 7: a double quote is not closed"):
        read_lines(tmp_path, [delimiter.join(["a", "b", "note"]), *rows])


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "t.xlsx"])
def test_read_table_limits_the_decoded_size(tmp_path, monkeypatch, name):
    frame, path = pd.DataFrame({"a": ["x" * 1000] * 100}), tmp_path / name
    {"t.csv.gz": frame.to_csv, "t.parquet": frame.to_parquet, "t.xlsx": frame.to_excel}[name](path)
    monkeypatch.setattr(limits, "MAX_DECODED_BYTES", 50_000)
    assert path.stat().st_size < 50_000
    with pytest.raises(KanzooError, match="counted without compression"):
        files.read_table(path)


def test_read_table_refuses_padding_past_the_cell_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELL_COUNT", 1000)
    workbook = openpyxl.Workbook()
    for row in [list(range(100)), *[[1]] * 20]:
        workbook.active.append(row)
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(KanzooError, match="limit of 1,000 cells"):
        files.read_table(tmp_path / "t.xlsx")


def test_read_table_reports_a_truncated_archive(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress("\n".join(ROWS).encode())[:-20])
    with pytest.raises(KanzooError, match="cannot be read as a table"):
        files.read_table(tmp_path / "t.csv.gz")


@pytest.mark.parametrize(("distinct_count", "has_identifier"), [(15, False), (100, False), (300, False), (300, True)])
def test_select_held_out_rows_keeps_duplicates_together(distinct_count, has_identifier):
    frame = pd.DataFrame(np.tile(np.random.default_rng(0).normal(size=(distinct_count, 2)), (4, 1)), columns=["x", "y"])
    features = frame[["x"]].assign(id=np.arange(len(frame), dtype=float)) if has_identifier else frame[["x"]]
    is_held_out = select_held_out_rows(features, frame.y, False, 0.2, 0)
    assert is_held_out.mean() == 0.2 and not set(frame.x[is_held_out]) & set(frame.x[~is_held_out])


def test_select_held_out_rows_is_independent_of_a_shuffle_with_the_same_seed():
    frame = pd.DataFrame({"x": np.random.default_rng(0).permutation(365) / 365})
    assert frame.x[select_held_out_rows(frame, frame.x, False, 0.2, 0)].mean() == pytest.approx(0.5, abs=0.1)


def test_select_version_1_rows_splits_few_distinct_rows_one_by_one():
    is_held_out = select_version_1_rows(pd.DataFrame({"x": np.arange(60) % 30}), 0.2, 0)
    assert is_held_out.tolist() == (np.random.default_rng(0).permutation(60) < 12).tolist()


@given(st.integers(0, 1000))
def test_select_held_out_rows_stratifies_classes(seed):
    target = pd.Series(np.repeat(["a", "b", "c", "d"], [177, 20, 2, 1]))
    is_held_out = select_held_out_rows(pd.DataFrame({"x": np.arange(200) / 3}), target, True, 0.2, seed)
    assert target[is_held_out].value_counts().to_dict() == {"a": 36, "b": 4}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.3, 0.1 + 0.2], True),
        ([0.3, float(np.float32(0.3))], True),
        ([0.0, 0.0], True),
        ([1e-19, 2e-19], False),
        ([1e9, 1e9 + 1], False),
        (1.7e9 + np.arange(50) / 10, False),
    ],
)
def test_is_constant_ignores_only_rounding_error(values, expected):
    assert is_constant(np.array(values)) == expected
