import pandas as pd
import pytest

from kanzoo.data.tables.source import TableSource
from kanzoo.tasks.tables import TableExamples, read_table_examples


def format_for_display(table):
    formats = {"price ($)": "${:,.2f}".format, "rate": "{:.0%}".format}
    return table.assign(**{name: table[name].map(formatter, na_action="ignore") for name, formatter in formats.items()})


def write_workbook(table, path):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame().to_excel(writer, sheet_name="empty")
        pd.DataFrame([["Sales"]]).to_excel(writer, sheet_name="data", header=False, index=False)
        table.rename(columns={"=cmd": " =cmd"}).replace("=SUM(A1)", " =SUM(A1)").to_excel(
            writer, sheet_name="data", startrow=2, startcol=1, index=False
        )


WRITERS = {
    "index.csv": lambda table, path: table.to_csv(path),
    "german.csv": lambda table, path: table.to_csv(path, sep=";", decimal=",", index=False, encoding="utf-8-sig"),
    "r.tsv": lambda table, path: table.to_csv(path, sep="\t", na_rep="NA", index=False, lineterminator="\r\n"),
    "title.CSV": lambda table, path: path.write_text(
        "Sales,,,\n\n" + table.to_csv(index=False, na_rep="#N/A") + ",,,\n"
    ),
    "total.csv": lambda table, path: path.write_text(table.to_csv(index=False) + "99999,Total,40,300\n"),
    "formatted.csv": lambda table, path: format_for_display(table).to_csv(path, index=False),
    "book.xlsx": write_workbook,
    "table.parquet": lambda table, path: table.to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_read_table_examples_is_independent_of_the_file_format(table, tmp_path, name):
    WRITERS[name](table, tmp_path / name)
    examples = read_table_examples(str(tmp_path / name), TableSource(), "e")
    actual = examples.features.assign(E=examples.target).reset_index(drop=True)
    pd.testing.assert_frame_equal(
        actual.astype({"=cmd": str}), table.dropna(subset="E").reset_index(drop=True), check_dtype=False
    )
    assert examples.missing_target_count == 1 and not examples.is_classification


def test_split_keeps_duplicate_rows_together(table):
    repeated = pd.concat([table.assign(rate=rate) for rate in (1, 2, 1, 2)], ignore_index=True)
    training, held_out = TableExamples(repeated.iloc[:, :3], repeated.E, is_classification=False).split(0.25, 0)
    assert len(held_out.target) == 80 and training.features.merge(held_out.features).empty
