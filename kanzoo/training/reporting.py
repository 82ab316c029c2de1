"""Shows a run's progress on the console."""

import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from kanzoo.training.metrics import MetricsRow, format_metric

# The interval between status lines, which replace the progress bar when stdout is not a terminal.
_STATUS_INTERVAL_SECONDS = 15


class Reporter:
    """A context that shows a progress bar, and prints a line for each evaluation. `unit` names the throughput."""

    def __init__(self, completed_steps: int, total_steps: int, unit: str) -> None:
        self.total_steps = total_steps
        self.unit = unit
        self.console = Console(markup=False, highlight=False, soft_wrap=True)
        columns = BarColumn(bar_width=24), MofNCompleteColumn(), TextColumn("{task.description}")
        self.progress = Progress(*columns, console=self.console, disable=not self.console.is_terminal)
        self.progress_task = self.progress.add_task("starting", total=total_steps, completed=completed_steps)
        self.last_print_time = time.monotonic()
        # The remaining time is estimated from the steps after the first row, whose duration includes compilation.
        self.first_step_and_time: tuple[float, float] | None = None

    def __enter__(self) -> Self:
        self.progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self.progress.stop()

    def advance(self) -> None:
        """Advance the progress bar by one step."""
        self.progress.advance(self.progress_task)

    def record(self, row: MetricsRow) -> None:
        """Show a row of metrics."""
        throughput = f"{row[f'{self.unit}_per_second']:,.0f} {self.unit}/s"
        status = f"loss {format_metric(row['loss'])}  {throughput}{self._format_remaining_time(row['step'])}"
        self.progress.update(self.progress_task, description=status)
        validation_text = "".join(
            f"  {name} {format_metric(value)}" for name, value in row.items() if name.startswith("val_")
        )
        is_terminal = self.console.is_terminal
        is_status_due = not is_terminal and time.monotonic() - self.last_print_time > _STATUS_INTERVAL_SECONDS
        if validation_text or is_status_due:
            line = f"step {row['step']}/{self.total_steps}{validation_text}"
            self.console.print(line if is_terminal else f"{line}  {status}")
            self.last_print_time = time.monotonic()

    def _format_remaining_time(self, step: float) -> str:
        if self.first_step_and_time is None:
            self.first_step_and_time = step, time.monotonic()
            return ""
        first_step, first_time = self.first_step_and_time
        seconds_per_step = (time.monotonic() - first_time) / (step - first_step)
        return f"  {timedelta(seconds=round(seconds_per_step * (self.total_steps - step)))} left"
