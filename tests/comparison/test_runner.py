import json

import numpy as np
import pandas as pd
import pytest
from helpers import (
    TINY_GPT_SETTINGS,
    capture_error,
    capture_output,
    format_flags,
)

from kanzoo.cli.main import main
from kanzoo.comparison.runner import ComparisonRunner

SHORT_COMPARISON_FLAGS = "--seeds=2", "--rates=1", "--train.steps=4"


def read_result_rows(directory):
    return {row["variant"]: row for row in json.loads((directory / "results.json").read_text())}


@pytest.mark.slow
def test_comparison_resumes_and_reports_the_test_loss(story, tmp_path, capsys, monkeypatch):
    for name, text in {"train": story[:5000], "validation": story[5000:5400], "test": story[5400:5800]}.items():
        (tmp_path / "text").mkdir(exist_ok=True)
        (tmp_path / "text" / f"{name}.txt").write_text(text, encoding="utf-8")
    output_directory = tmp_path / "out"
    started_runs = []
    original_train = ComparisonRunner._train
    command = [
        "compare",
        "gpt",
        f"--data.path={tmp_path / 'text'}",
        f"--out={output_directory}",
        *format_flags(TINY_GPT_SETTINGS),
        "--seeds=2",
    ]
    command += ["--variants", "gated", "--rates", "1", "1e30"]

    def record_and_train(self, job, directory):
        started_runs.append(directory)
        if len(started_runs) == 3:
            raise KeyboardInterrupt
        return original_train(self, job, directory)

    monkeypatch.setattr(ComparisonRunner, "_train", record_and_train)
    with pytest.raises(SystemExit):
        main(command)
    assert (
        "Test loss" in capture_output(capsys, *command)
        and len(started_runs) == 7
        and (output_directory / "results.png").exists()
    )
    rows = read_result_rows(output_directory)
    eval_output = capture_output(
        capsys, "eval", output_directory / "gated" / "rate-1-seed-1", "--data.path", tmp_path / "text", "--format=json"
    )
    assert rows["gated"]["values"][1] == pytest.approx(json.loads(eval_output)["loss"], rel=1e-5)
    assert rows["gated"]["twin"] == "swiglu" and rows["gated"]["learning_rate"] == 5e-3
    assert "other settings" in capture_error([*command, "--train.steps=7"])


@pytest.mark.parametrize(
    ("job", "options", "metric"),
    [
        ("vision", ["--variants=shared", "--match=flops", "--model.widths=[8]"], "accuracy"),
        ("rnn", ["--match=time", "--model.width=4", "--model.window=8"], "mse"),
        ("table", ["--match=paper_flops", "--data.target=y", "--model.widths=[3]"], "rmse"),
    ],
)
@pytest.mark.slow
def test_comparison_scales_steps_to_match_the_baseline_cost(job, options, metric, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=[*"aby"])
    table.to_csv(tmp_path / "t.csv")
    data_flags = [f"--data.path={tmp_path / 't.csv'}"] if job == "table" else []
    main(
        [
            "compare",
            job,
            f"--out={tmp_path / 'out'}",
            *options,
            *data_flags,
            *SHORT_COMPARISON_FLAGS,
            "--train.steps=20",
        ]
    )
    kan, baseline = read_result_rows(tmp_path / "out").values()
    assert kan["metric"] == metric and kan["parameters"] == pytest.approx(baseline["parameters"], rel=0.2)
    assert baseline["steps"] == 20
    if job != "rnn":
        cost = "flops" if job == "vision" else "paper_flops"
        assert kan["steps"] == max(1, round(20 * baseline[cost] / kan[cost])) < 20
