"""Saved files hold no absolute path, and a moved project resumes."""

import json
import shutil

import pytest
import yaml
from helpers import TINY_GPT_SETTINGS, capture_error, format_flags, run_training

from kanzoo.cli.main import main
from kanzoo.cli.train import read_settings
from kanzoo.training.metrics import read_metrics
from kanzoo.training.paths import make_paths_relative, resolve_stored_paths

# A pretrained model determines these settings.
FINE_TUNING_SETTINGS = {"model__layers": None, "model__width": None}


@pytest.fixture
def project(story, tmp_path):
    (directory := tmp_path / "private-name").mkdir()
    (directory / "text.txt").write_text(story[:3000], encoding="utf-8")
    return directory


def move_project(project):
    """Assert that no file contains the project's name, and move it to another depth."""
    assert [path for path in project.rglob("*") if path.is_file() and b"private-name" in path.read_bytes()] == []
    (project.parent / "archive").mkdir()
    return project.rename(project.parent / "archive" / "moved")


def get_last_step(run_directory):
    return list(read_metrics(run_directory))[-1]["step"]


def test_resume_finds_moved_data_tokenizer_and_pretrained_model(project):
    text = project / "text.txt"
    run_training(text, project / "base")
    run_training(text, project / "runs/tuned", model__pretrained=project / "base", **FINE_TUNING_SETTINGS)
    run_training(text, project / "runs/fresh", data__tokenizer=project / "base/model")
    moved = move_project(project)
    for run_directory in (moved / "runs/tuned", moved / "runs/fresh"):
        main(["train", "gpt", f"--resume={run_directory}", "--train.steps=7"])
        assert get_last_step(run_directory) == 7
    job, *_ = read_settings("gpt", [f"--config={moved / 'runs/tuned/config.yaml'}"])
    assert (job.data.path, job.model.pretrained) == (str(moved / "text.txt"), str(moved / "base"))

    command = ["train", "gpt", f"--resume={moved / 'runs/tuned'}"]
    (moved / "base").rename(moved / "renamed")
    assert "give its new location with --model.pretrained" in capture_error(command)
    run_training(moved / "text.txt", moved / "other", model__heads=4)
    assert "config.json of model.pretrained is not" in capture_error(
        [*command, f"--model.pretrained={moved / 'other'}"]
    )


def test_resume_accepts_absolute_paths_from_earlier_releases(project):
    run_training(project / "text.txt", project / "base")
    run_training(project / "text.txt", project / "run", model__pretrained=project / "base", **FINE_TUNING_SETTINGS)
    config = yaml.safe_load((project / "run/config.yaml").read_text())
    config["data"]["path"], config["model"]["pretrained"] = str(project / "text.txt"), str(project / "base")
    (project / "run/config.yaml").write_text(yaml.safe_dump(config))
    manifest_path = project / "run/checkpoints/step-000000006/state.json"
    manifest = json.loads(manifest_path.read_text())
    manifest_path.write_text(json.dumps(manifest | {"identity": {"model.pretrained": str(project / "base")}}))
    (project / "base").rename(project / "renamed")
    main(
        ["train", "gpt", f"--resume={project / 'run'}", f"--model.pretrained={project / 'renamed'}", "--train.steps=7"]
    )
    assert get_last_step(project / "run") == 7


def test_resume_finds_a_moved_problem_file_and_rejects_a_changed_one(project):
    source = "from kanzoo.science.pde import EXAMPLES\nproblem = EXAMPLES['poisson']\n"
    (project / "problem.py").write_text(source)
    options = ["--train.steps=1", "--train.batch_size=16", "--model.widths=[2]"]
    main(["train", "pde", f"--data.problem={project / 'problem.py'}", f"--out={project / 'run'}", *options])
    moved = move_project(project)
    command = ["train", "pde", f"--resume={moved / 'run'}", "--train.steps=2"]
    main(command)
    assert get_last_step(moved / "run") == 2
    (moved / "problem.py").write_text(f"{source}problem.conditions = []\n")
    assert "the problem is not what the run was trained with" in capture_error(command)


def test_compare_continues_after_a_move_and_rejects_changed_data(project):
    def create_command(directory):
        options = format_flags(
            TINY_GPT_SETTINGS | {"train.steps": 1, "data.path": directory / "text.txt", "out": directory / "out"}
        )
        return ["compare", "gpt", *options, "--seeds=2", "--rates=1", "--variants=gated"]

    main(create_command(project))
    expected = (project / "out/results.json").read_text()
    moved = move_project(project)
    main(create_command(moved))
    assert (moved / "out/results.json").read_text() == expected
    (moved / "text.txt").write_text("other text " * 300)
    assert "is not what the run was trained with" in capture_error(create_command(moved))


@pytest.mark.parametrize(
    ("data_path", "run_path", "expected"),
    [
        ("home/project/data", "home/project/runs/first", "../../data"),
        ("home/project", "home/project/run", "./.."),
        ("home/data", "scratch/run", "~/data"),
    ],
)
def test_stored_paths_round_trip(tmp_path, monkeypatch, data_path, run_path, expected):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / data_path).mkdir(parents=True)
    settings = {"data": {"path": str(tmp_path / data_path), "tokenizer": "owner/name", "decimal": "."}}
    stored = make_paths_relative(settings, tmp_path / run_path)
    assert stored == {"data": {"path": expected, "tokenizer": "owner/name", "decimal": "."}}
    assert resolve_stored_paths(stored, tmp_path / run_path) == {"data.path": str(tmp_path / data_path)}


def test_stored_path_keeps_a_symlink_inside_the_project(project, tmp_path):
    shutil.copytree(project, tmp_path / "storage")
    (project / "data").symlink_to(tmp_path / "storage")
    stored = make_paths_relative({"data": {"path": str(project / "data/text.txt")}}, project / "run")
    assert stored["data"]["path"] == "../data/text.txt"


@pytest.mark.parametrize("name", ["text.txt", "problem.py"])
def test_ancestor_search_finds_data_but_never_code(project, name):
    (project / name).touch()
    stored = make_paths_relative({"data": {"path": str(project / name)}}, project / "run")
    moved_run = project / "archive/old/run"
    missing_path = str(project / "archive/old" / name)
    assert resolve_stored_paths(stored, moved_run) == {"data.path": missing_path}
    expected = missing_path if name.endswith(".py") else str(project / name)
    assert resolve_stored_paths(stored, moved_run, search_ancestors=True) == {"data.path": expected}
