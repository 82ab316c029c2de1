from typing import ClassVar

import pytest
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker
from helpers import build_train_command, capture_error, run_training

from kanzoo.training import trackers


class RecordingTracker(GeneralTracker):
    name = "recording"
    requires_logging_directory = False
    tracker = None
    calls: ClassVar[list] = []

    def __init__(self, project_name):
        self.calls.append(project_name)

    def store_init_configuration(self, values):
        self.calls.append(values)

    def log(self, values, step):
        self.calls.append(values | {"step": step, "world_size": 1})

    def finish(self):
        self.calls.append("finish")


@pytest.fixture
def tracker_calls(monkeypatch):
    monkeypatch.setitem(LOGGER_TYPE_TO_CLASS, "recording", RecordingTracker)
    monkeypatch.setattr(RecordingTracker, "calls", [])
    return RecordingTracker.calls


def test_report_to_sends_settings_and_rows_to_tracker(tracker_calls, story_file, tmp_path):
    rows = run_training(story_file, tmp_path, train__report_to="[recording]", train__steps=2, train__log_every=1)
    project_name, settings, *logged_rows, last_call = tracker_calls
    assert (project_name, logged_rows, last_call) == ("kanzoo", rows, "finish")
    assert settings["train.steps"] == 2 and "data.path" not in settings
    assert not (tmp_path / "tensorboard").exists()


@pytest.mark.parametrize(("name", "message"), [("wandbb", "Did you mean 'wandb'"), ("wandb", "pip install wandb")])
def test_report_to_rejects_unknown_or_missing_tracker(name, message, story_file, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "get_available_trackers", list)
    assert message in capture_error(build_train_command(story_file, tmp_path / "run", train__report_to=f"[{name}]"))
    assert not (tmp_path / "run").exists()


def test_report_to_summarizes_tracker_start_failure(tracker_calls, story_file, tmp_path, monkeypatch):
    def fail_to_start(self):
        raise PermissionError("No API key.")

    monkeypatch.setattr(RecordingTracker, "start", fail_to_start)
    command = build_train_command(story_file, tmp_path, train__report_to="[recording]")
    assert "recording tracker did not start: No API key." in capture_error(command)
