"""`kanzoo fit`, and the commands that use the model it saves."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import (
    ROOT,
    capture_error,
    capture_output,
)

from kanzoo.cli.main import main

FAST_FIT_FLAGS = "--hidden=0", "--formula_seconds=0"


def test_fit_saves_a_model_for_predict_eval_and_plot(table, tmp_path, capsys):
    table_path = tmp_path / "t.csv"
    run_directory = tmp_path / "run"
    predictions_path = tmp_path / "out.csv"
    table.to_csv(table_path, index=False)
    output = capture_output(capsys, "fit", table_path, "--target=E", "--out", run_directory, *FAST_FIT_FLAGS)
    report = json.loads((run_directory / "report.json").read_text())
    assert "Missing cells: rate (1)" in output and "1 rows without a target" in output and "=cmd (3)" in output
    assert report["held_out"]["KAN"]["rmse"] < report["held_out"]["linear"]["rmse"] and "MLP" in report["held_out"]
    assert (run_directory / "effects.png").stat().st_size and (run_directory / "held_out.png").stat().st_size

    table.iloc[:, [2, 1, 0]].to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    main(["predict", str(run_directory), str(tmp_path / "new.csv"), "--out", str(predictions_path)])
    written = pd.read_csv(predictions_path)
    assert list(written) == ["rate", "'=cmd", "price ($)", "predicted E"] and "'=SUM(A1)" in set(written["'=cmd"])
    errors = written["predicted E"] - table.E
    metrics = json.loads(capture_output(capsys, "eval", run_directory, "--data.path", table_path, "--format=json"))
    assert errors.abs().median() < 0.01 and metrics["mse"] == pytest.approx((errors**2).mean())
    assert "the network" in capture_output(
        capsys, "plot", run_directory, "--data.path", table_path, "--out", tmp_path / "p.png"
    )
    assert "will not be overwritten" in capture_error(["fit", table_path, "--target=E", "--out", run_directory])
    assert "new file" in capture_error(["predict", run_directory, table_path, "--out", predictions_path])
    table.drop(columns="rate").to_csv(table_path, index=False)
    assert "'rate'" in capture_error(["predict", run_directory, table_path, "--out", tmp_path / "other.csv"])


@pytest.mark.slow
def test_fit_reports_a_formula_in_the_column_names(tmp_path, capsys):
    table = pd.DataFrame(np.random.default_rng(0).uniform(1, 3, (200, 2)), columns=["gamma", "price ($)"])
    table.assign(E=table.gamma**2 / table["price ($)"]).to_csv(tmp_path / "t.csv", index=False)
    options = "--hidden=2", "--members=1", "--format=json", "--out", tmp_path / "run"
    report = json.loads(capture_output(capsys, "fit", tmp_path / "t.csv", "--target=E", *options))
    assert report["formula"] == "gamma**2/[price ($)]" and report["latex"] == r"\frac{\gamma^{2}}{\text{price (\$)}}"
    assert report["held_out"]["formula"]["rmse"] < 1e-12


def test_fit_classifies_a_text_target(table, tmp_path, capsys):
    table.assign(E=np.where(table.rate > 0.5, "high", "low")).to_csv(tmp_path / "t.csv", index=False)
    main(["fit", str(tmp_path / "t.csv"), "--target=E", f"--out={tmp_path / 'run'}", *FAST_FIT_FLAGS])
    main(["predict", str(tmp_path / "run"), str(tmp_path / "t.csv"), f"--out={tmp_path / 'p.csv'}"])
    written = pd.read_csv(tmp_path / "p.csv")
    assert (written["predicted E"] == written.E).mean() > 0.9
    assert ((written["probability of high"] > 0.5) == (written["predicted E"] == "high")).all()


@pytest.mark.parametrize(
    ("modify_table", "options", "message"),
    [
        (lambda table: table, ["--target=F"], "Choose from: =cmd, E, price ($), rate"),
        (lambda table: table, [], "Its columns are: price ($), =cmd, rate, E"),
        (lambda table: table.astype(str).replace(str(table.rate[7]), "0.4o"), ["--target=E"], "'rate' holds '0.4o'"),
        (lambda table: table[:9], ["--target=E"], "at least 20 rows"),
        (lambda table: table, ["--target==cmd", "--task=regress"], "not a number"),
        (lambda table: table, ["--target=E", "--task=classify"], "too many for classes"),
        (lambda table: table.assign(day="01/02/2024"), ["--target=E"], "ambiguous"),
    ],
)
def test_fit_rejects_invalid_tables(table, tmp_path, modify_table, options, message):
    modify_table(table).to_csv(tmp_path / "t.csv", index=False)
    assert message in capture_error(["fit", tmp_path / "t.csv", "--out", tmp_path / "run", *options])
    assert not (tmp_path / "run").exists()


def fit_table(table, directory, target):
    table.to_csv(directory / "train.csv", index=False)
    main(["fit", str(directory / "train.csv"), f"--target={target}", f"--out={directory / 'run'}", *FAST_FIT_FLAGS])
    return directory / "run"


@pytest.fixture(scope="module")
def sales_run(tmp_path_factory):
    """The price is the day of the year, plus the area, plus 100 in zone 2."""
    days = np.random.default_rng(0).permutation(365)[:120]
    table = pd.DataFrame(
        {
            "order": 123456789012345600 + np.arange(120),
            "sold": (pd.Timestamp("2023-01-01") + pd.to_timedelta(days, "D")).strftime("%d/%m/%Y"),
            "area": np.arange(120) * 7 % 40,
            "zone": np.array(["1", "2", "X"])[np.arange(120) % 3],
            "constant": np.where(np.arange(120) % 7, 0.3, 0.1 + 0.2),
        }
    )
    return fit_table(
        table.assign(price=days + table.area + 100 * (table.zone == "2")), tmp_path_factory.mktemp("fit"), "price"
    )


def test_predict_applies_the_saved_schema_and_preserves_input_cells(sales_run, tmp_path, capsys):
    lines = [
        "note,order,sold,area,zone,constant",
        "007,123456789012345678,02/11/2023,1e1,2.0,",
        "-1e-05,,01/12/2023,020,01,",
    ]
    (tmp_path / "new.csv").write_text("\n".join(lines))
    main(["predict", str(sales_run), str(tmp_path / "new.csv"), "--out", str(tmp_path / "out.csv")])
    written = [line.rsplit(",", 1) for line in (tmp_path / "out.csv").read_text().splitlines()]
    assert [cells for cells, _ in written] == lines
    assert [float(price) for _, price in written[1:]] == pytest.approx([305 + 10 + 100, 334 + 20], abs=0.5)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["02/11/2023,#REF!,1", "03/11/2023,,2"], "All 2 values of 'area'"),
        (["-,-,label", "02/11/2023,5,1"], "line 2 has no usable value"),
        (["02.11.2023,5,1"], "is ambiguous: 2023-11-02 or 2023-02-11"),
        (["02/11/2023,5,1", "02/11/2023,large,1"], "line 3: 'area' holds 'large'"),
    ],
)
def test_predict_rejects_unusable_input(sales_run, tmp_path, rows, message):
    (tmp_path / "new.csv").write_text("\n".join(["sold,area,zone,order,constant", *(f"{row},," for row in rows)]))
    assert message in capture_error(["predict", sales_run, tmp_path / "new.csv", "--out", tmp_path / "out.csv"])
    assert not (tmp_path / "out.csv").exists()


def test_fit_reports_the_schema_and_constant_columns(sales_run):
    report = json.loads((sales_run / "report.json").read_text())
    assert report["unused"] == ["order", "constant"] and report["schema"]["date_formats"] == {"sold": "%d/%m/%Y"}


@pytest.mark.parametrize("labels", [["01", "02", "X"], ["01", "02", "03"], ["True", "False", "False"]], ids=str)
def test_eval_matches_class_labels_by_value(labels, tmp_path, capsys):
    table = pd.DataFrame({"size": np.linspace(0, 1, 90), "code": np.repeat(labels, 30)})
    run_directory = fit_table(table, tmp_path, "code")
    assert set(json.loads((run_directory / "model" / "table.json").read_text())["classes"]) == set(labels)
    table[:55].assign(code=table.code.str.lstrip("0").str.upper()).to_csv(tmp_path / "subset.csv", index=False)
    output = capture_output(capsys, "eval", run_directory, "--data.path", tmp_path / "subset.csv", "--format=json")
    assert json.loads(output)["accuracy"] > 0.9


def test_predict_opens_a_format_1_table_model(tmp_path):
    """That model's price is the day of 2023 from 0, plus the area, plus 5 for kind b."""
    (tmp_path / "new.csv").write_text("kind,area,sold\nb,10,21/01/2023\na,30,01/02/2023\n")
    model_directory = ROOT / "tests" / "formats" / "1" / "table"
    main(["predict", str(model_directory), str(tmp_path / "new.csv"), "--out", str(tmp_path / "out.csv")])
    assert pd.read_csv(tmp_path / "out.csv")["predicted price"].tolist() == pytest.approx([35, 61], abs=0.01)
