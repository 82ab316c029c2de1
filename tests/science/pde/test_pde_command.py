import pytest
from helpers import capture_error, have_equal_weights, run_on_two_processes

import kanzoo
from kanzoo.cli.main import main
from kanzoo.files import remove_directory
from kanzoo.science import pde
from kanzoo.training.metrics import read_metrics

SHORT_RUN_FLAGS = ["--model.widths=[2]", "--train.batch_size=64", "--train.log_every=1", "--train.steps=2"]


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", pde.EXAMPLES)
def test_train_pde_runs_each_example_and_its_mlp_baseline(name, tmp_path):
    parameter_counts = []
    for flag_value in ("false", "true"):
        run_directory = tmp_path / flag_value
        main(
            ["train", "pde", "--config", name, f"--model.twin={flag_value}", f"--out={run_directory}", *SHORT_RUN_FLAGS]
        )
        records = list(read_metrics(run_directory))
        assert records[-1]["loss"] < records[0]["loss"]
        assert "val_mse" in records[-1]
        assert (run_directory / "solution.png").exists()
        parameter_counts.append(kanzoo.from_pretrained(run_directory).num_parameters())
    assert parameter_counts[1] == pytest.approx(parameter_counts[0], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["lm", "lbfgs", "adamw"])
def test_train_pde_matches_on_two_processes_and_after_resume(optimizer, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    command = ["train", "pde", f"--train.optimizer={optimizer}", "--train.checkpoint_every=1", *SHORT_RUN_FLAGS]
    run_on_two_processes([*command, f"--out={tmp_path / 'distributed'}"])
    for name in ("reference", "resumed"):
        main([*command, f"--out={tmp_path / name}"])
    expected_losses = [record["loss"] for record in read_metrics(tmp_path / "reference")]
    distributed_records = list(read_metrics(tmp_path / "distributed"))
    assert distributed_records[0]["world_size"] == 2
    assert [record["loss"] for record in distributed_records] == pytest.approx(expected_losses, rel=1e-5)

    remove_directory(tmp_path / "resumed" / "checkpoints" / "step-000000002")
    main(["train", "pde", "--resume", str(tmp_path / "resumed")])
    assert have_equal_weights(tmp_path / "reference", tmp_path / "resumed")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("problem = 3", "must set `problem`"),
        ("problem = Problem({'x': (0, 1)}, lambda u, z: u)", "'z'"),
        ("problem = Problem({'x': (1, 0)}, lambda u: u)", "The end of x"),
        ("problem = Problem({'x': (0, 1)}, lambda u: u / 0)", "not finite at the start"),
        ("problem = Problem({'x': (0, 1)}, lambda u: u[:3])", "one value for each point"),
        ("problem = Problem({'x': (0, 1)}, lambda u: u, [Condition(lambda u: u, {'t': 0})])", "coordinate 't'"),
        ("problem = Problem({'x': (0, 1)}, energy=lambda u: u * u)", "--train.optimizer lbfgs"),
    ],
)
def test_train_pde_rejects_invalid_problem_before_creating_run_directory(code, message, tmp_path):
    problem_path = tmp_path / "problem.py"
    problem_path.write_text(f"from kanzoo.science.pde import *\n{code}")
    assert message in capture_error(["train", "pde", "--data.problem", problem_path, "--out", tmp_path / "run"])
    assert not (tmp_path / "run").exists()
