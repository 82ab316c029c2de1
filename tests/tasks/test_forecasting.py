import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, capture_error, capture_output, format_flags, have_equal_weights, perturb_parameters

import kanzoo
from kanzoo.cli.main import main
from kanzoo.tasks.rnn import RNNSettings
from kanzoo.training.metrics import read_metrics

WINDOW, HORIZON = 12, 5


def create_table(row_count=300):
    """Return two periodic series and a constant, with names that spreadsheets and matplotlib treat as formulas."""
    angle = np.arange(row_count) * np.pi / 6
    columns = {
        "=cmd": 1000 + 50 * np.sin(angle) ** 3,
        "$price_$": 0.01 * np.cos(angle),
        "flat": np.full(row_count, 7.1),
    }
    return pd.DataFrame(columns, pd.date_range("2024-01-01", periods=row_count, name="day"))


@pytest.fixture(scope="module")
def series_file(tmp_path_factory):
    noisy = create_table() * (1 + 1e-3 * np.random.default_rng(0).normal(size=(300, 3)) * [1, 1, 0])
    path = tmp_path_factory.mktemp("series") / "series.csv"
    noisy.to_csv(path)
    return path


def build_command(series_file, out, settings=None):
    defaults = {"model.window": WINDOW, "model.horizon": HORIZON, "model.width": 8, "train.steps": 20}
    return ["train", "rnn", *format_flags({"data.path": series_file, "out": out} | defaults | (settings or {}))]


@pytest.fixture(scope="module")
def run_directory(series_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    main(build_command(series_file, directory))
    return directory


def test_eval_matches_numpy_on_test_rows_scaled_by_training_rows(run_directory, series_file, capsys):
    values = pd.read_csv(series_file, index_col=0).to_numpy()
    scaled = (values - values[:210].mean(0)) / [*values[:210, :2].std(0), 1]

    def get_windows(start, stop):
        windows = np.stack([scaled[row - WINDOW : row + HORIZON] for row in range(start, stop - HORIZON + 1)])
        return windows[:, :WINDOW], windows[:, WINDOW:]

    train_past, train_future = get_windows(WINDOW, 210)
    train_level = train_past.mean(1, keepdims=True)
    x = np.concatenate((train_past - train_level).mT)
    y = np.concatenate((train_future - train_level).mT)
    past, future = get_windows(240, 300)
    level = past.mean(1, keepdims=True)
    forecasts = {
        "": kanzoo.from_pretrained(run_directory)(torch.tensor(past).float()).predictions.detach().numpy(),
        "last_value_": past[:, -1:],
        "linear_": level + np.linalg.lstsq(x, y, rcond=1e-9)[0].T @ (past - level),
    }
    expected = {
        f"{prefix}{metric}": (abs(forecast - future) ** exponent).mean()
        for prefix, forecast in forecasts.items()
        for metric, exponent in [("mse", 2), ("mae", 1)]
    }
    metrics = json.loads(capture_output(capsys, "eval", run_directory, "--data.path", series_file, "--format=json"))
    assert metrics["scored"] == "the test split: forecasts of rows 241 to 300 of 300"
    assert {name: metrics[name] for name in (*expected, "loss")} == pytest.approx(
        expected | {"loss": expected["mse"]}, rel=0.01
    )
    metrics = json.loads(
        capture_output(capsys, "eval", run_directory, "--data.path", series_file, "--format=json", "--split=val")
    )
    assert metrics["mse"] == pytest.approx(list(read_metrics(run_directory))[-1]["val_mse"], rel=1e-4)


def test_eval_uses_all_rows_of_an_unknown_series(run_directory, tmp_path, capsys):
    create_table(40).to_csv(tmp_path / "new.csv")
    assert (
        json.loads(capture_output(capsys, "eval", run_directory, "--data.path", tmp_path / "new.csv", "--format=json"))[
            "mse"
        ]
        < 0.01
    )
    assert "not the series" in capture_error(
        ["eval", run_directory, "--data.path", tmp_path / "new.csv", "--split=test"]
    )


@pytest.mark.parametrize("removed_count", [0, 50])
def test_eval_scores_only_test_rows_of_an_edited_training_file(
    run_directory, series_file, tmp_path, capsys, removed_count
):
    edited = pd.read_csv(series_file, dtype=str)
    edited.iloc[60, 1] = "1000"
    edited[removed_count:].to_csv(tmp_path / "edited.csv", index=False)
    before, after = (
        json.loads(capture_output(capsys, "eval", run_directory, "--data.path", path, "--format=json"))
        for path in (series_file, tmp_path / "edited.csv")
    )
    assert after["mse"] == before["mse"] and f"rows {241 - removed_count} to" in after["scored"]


def test_resume_refuses_changed_validation_rows(run_directory, series_file, tmp_path):
    edited = pd.read_csv(series_file, dtype=str)
    edited.iloc[220, 1] = "1000"
    edited.to_csv(tmp_path / "edited.csv", index=False)
    options = format_flags(
        {"resume": run_directory, "out": tmp_path / "run", "data.path": tmp_path / "edited.csv", "train.steps": 30}
    )
    assert "the validation rows" in capture_error(["train", "rnn", *options])


def test_resume_keeps_the_columns_of_a_format_1_run(tmp_path):
    """The saved run treats `week` as a series, and not as the time column."""
    weeks = np.arange(100)
    pd.DataFrame({"week": weeks + 1, "sales": weeks * 7 % 13}).to_csv(tmp_path / "series.csv", index=False)
    run_directory = ROOT / "tests" / "formats" / "1" / "series_run"
    options = format_flags(
        {"resume": run_directory, "out": tmp_path / "run", "data.path": tmp_path / "series.csv", "train.steps": 3}
    )
    main(["train", "rnn", *options])
    assert kanzoo.from_pretrained(tmp_path / "run").config.columns == ["week", "sales"]
    assert [row["step"] for row in read_metrics(tmp_path / "run")][-1] == 3


def test_predict_continues_in_the_original_units_and_dates_for_any_horizon(run_directory, series_file, tmp_path):
    arguments = ["predict", str(run_directory), str(series_file), "--horizon=13", "--out", str(tmp_path / "next.csv")]
    main(arguments)
    actual = pd.read_csv(tmp_path / "next.csv")
    expected = create_table(313)[300:]
    assert list(actual) == ["day", "'=cmd", "$price_$", "flat"]
    assert list(actual["day"]) == list(expected.index.astype(str))
    assert (abs(actual.iloc[:, 1:].to_numpy() - expected.to_numpy()) < [5, 0.001, 0.1]).all()
    assert (tmp_path / "next.png").read_bytes().startswith(b"\x89PNG")
    assert "new file" in capture_error(arguments)


def test_predict_and_train_reject_invalid_input(run_directory, series_file, tmp_path):
    create_table(WINDOW - 1).to_csv(tmp_path / "short.csv")
    create_table().drop(columns="flat").to_csv(tmp_path / "narrow.csv")
    out = "--out", tmp_path / "next.csv"
    assert "11 rows, and the window is 12" in capture_error(["predict", run_directory, tmp_path / "short.csv", *out])
    assert "Unknown series column 'flat'" in capture_error(["predict", run_directory, tmp_path / "narrow.csv", *out])
    assert "give it a file" in capture_error(["predict", run_directory, *out])
    assert "too short: its train part has 8 rows" in capture_error(
        build_command(tmp_path / "short.csv", tmp_path / "run")
    )
    assert "Did you mean 'lstm'" in capture_error(build_command(series_file, tmp_path / "run", {"model.cell": "ltsm"}))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["narrow.csv", "short.csv"]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"model.twin": True}, {"model.cell": "tkan"}], ids=str)
def test_forecaster_beats_the_linear_baseline_on_mackey_glass(tmp_path, capsys, settings):
    main(
        [
            "train",
            "rnn",
            "--config=mackey-glass",
            *format_flags({"out": tmp_path, "train.steps": 150, "train.learning_rate": 0.02} | settings),
        ]
    )
    metrics = json.loads(capture_output(capsys, "eval", tmp_path, "--format=json"))
    assert metrics["mse"] < 0.9 * metrics["linear_mse"] < metrics["last_value_mse"]


def test_forecast_task_resumes_exactly(series_file, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    settings = {"config": "etth1", "data.split": "[200,50,50]", "train.checkpoint_every": 15}
    main(build_command(series_file, tmp_path / "uninterrupted", settings))
    shutil.copytree(
        tmp_path / "uninterrupted", tmp_path / "interrupted", ignore=shutil.ignore_patterns("step-000000020")
    )
    shutil.rmtree(tmp_path / "interrupted" / "model")
    main(["train", "rnn", "--resume", str(tmp_path / "interrupted")])
    assert have_equal_weights(tmp_path / "uninterrupted", tmp_path / "interrupted")


@pytest.mark.parametrize("mix_series", [False, True])
def test_forecaster_couples_series_only_with_mix_series(mix_series):
    model = perturb_parameters(
        RNNSettings(window=10, horizon=3, patch=4, mix_series=mix_series).build_model(columns=["a", "b"])
    )
    past = torch.randn(2, 10, 2)
    perturbed_past = past.clone()
    perturbed_past[0, 0, 1] += 1
    has_changed = (model(perturbed_past).predictions != model(past).predictions).any(1)
    assert has_changed.tolist() == [[mix_series, True], [False, False]]
