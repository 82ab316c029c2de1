"""Writes and reads a run's metrics: metrics.jsonl, the trackers and the loss plot."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from kanzoo.files import write_atomically
from kanzoo.training.paths import Settings
from kanzoo.training.plots import plot_losses, save_png
from kanzoo.training.trackers import start_tracker

MetricsRow = dict[str, float]

METRICS_FILE = "metrics.jsonl"


def read_metrics(run_directory: Path) -> Iterator[MetricsRow]:
    """Yield the rows of a run's metrics.jsonl, if it exists."""
    with suppress(FileNotFoundError), (run_directory / METRICS_FILE).open() as lines:
        # A killed process can leave the last line incomplete.
        yield from (json.loads(line) for line in lines if line.endswith("\n"))


def format_metric(value: float) -> str:
    return f"{value:.4f}" if value == 0 or abs(value) >= 0.01 else f"{value:.2e}"


class MetricsLogger:
    """A context that appends rows to metrics.jsonl and sends them to trackers, and writes loss.png on exit.

    Args:
        run_directory: The directory of the files.
        completed_steps: The step from which the run continues. Later rows, from an interrupted run, are discarded.
        tracker_names: The names of Accelerate's trackers.
        settings: The job's settings, which the trackers record.
    """

    def __init__(
        self,
        run_directory: Path,
        completed_steps: int,
        tracker_names: Sequence[str] = ("tensorboard",),
        settings: Settings | None = None,
    ) -> None:
        self.run_directory = run_directory
        with ExitStack() as stack:
            self.trackers = [
                stack.enter_context(start_tracker(name, run_directory, completed_steps, settings or {}))
                for name in dict.fromkeys(tracker_names)
            ]
            lines = [json.dumps(row) + "\n" for row in read_metrics(run_directory) if row["step"] <= completed_steps]
            write_atomically(run_directory / METRICS_FILE, "".join(lines))
            self._exit_stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._exit_stack:
            save_png(plot_losses(list(read_metrics(self.run_directory))), self.run_directory / "loss.png")

    def write_row(self, row: MetricsRow) -> None:
        with (self.run_directory / METRICS_FILE).open("a") as file:
            file.write(json.dumps(row) + "\n")
        values = {name: value for name, value in row.items() if name not in ("step", "world_size")}
        for tracker in self.trackers:
            tracker.log(dict(values), step=int(row["step"]))
