"""Plots a run's results. matplotlib is imported only when a figure is created."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kanzoo.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The largest confusion matrices that show class names, and that show a count in each cell.
_MAX_LABELED_CLASSES = 40
_MAX_ANNOTATED_CLASSES = 20
# A cell with a larger fraction is dark, so its text is white.
_DARK_CELL_FRACTION = 0.35
_MAX_PLOTTED_SERIES = 8
# Losses that span a larger ratio are plotted on a logarithmic axis.
_LOG_SCALE_RATIO = 1000


def _create_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_png(figure: "Figure", path: Path, dpi: int = 120) -> None:
    """Create or replace `path` atomically."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    write_atomically(path, buffer.getvalue())


def plot_losses(rows: list[dict[str, float]]) -> "Figure":
    """Plot the training and validation loss in rows of metrics.jsonl against the step."""
    figure = _create_figure(6, 4)
    axes = figure.subplots()
    for key, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
        matching_rows = [row for row in rows if key in row]
        axes.plot([row["step"] for row in matching_rows], [row[key] for row in matching_rows], style, label=label)
    losses = [row["loss"] for row in rows]
    uses_log_scale = 0 < _LOG_SCALE_RATIO * min(losses, default=0) < max(losses, default=0)
    axes.set(xlabel="step", ylabel="loss", yscale="log" if uses_log_scale else "linear")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def plot_confusion(counts: np.ndarray, classes: Mapping[int, str]) -> "Figure":
    """Plot a confusion matrix whose rows are the true classes.

    The color is the fraction of the row, on a square-root scale that makes rare errors visible.
    """
    from matplotlib.colors import PowerNorm

    figure = _create_figure(8, 7)
    axes = figure.subplots()
    fractions = counts / counts.sum(1, keepdims=True).clip(min=1)
    image = axes.imshow(fractions, cmap="Blues", norm=PowerNorm(0.5, 0, 1))
    figure.colorbar(image, label="fraction of the true class")
    axes.set(xlabel="predicted class", ylabel="true class", title=f"accuracy {counts.trace() / counts.sum():.2%}")
    if len(counts) <= _MAX_LABELED_CLASSES:
        names = [classes[index][:30] for index in range(len(counts))]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
    if len(counts) <= _MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(counts):
            color = "white" if fractions[row, column] > _DARK_CELL_FRACTION else "black"
            axes.text(column, row, f"{counts[row, column]:.0f}", ha="center", va="center", color=color, size=8)
    return figure


def plot_forecast(
    past_times: Sequence[Any], past: np.ndarray, times: Sequence[Any], forecast: np.ndarray, names: list[str]
) -> "Figure":
    """Plot `past` and `forecast`, of shape `(steps, series)`, with one panel for each of the first few series."""
    panel_count = min(len(names), _MAX_PLOTTED_SERIES)
    figure = _create_figure(9, 1.2 + 1.4 * panel_count)
    panels = figure.subplots(nrows=panel_count, sharex=True, squeeze=False)
    for index, axes in enumerate(panels.flat):
        axes.plot(past_times, past[:, index], label="history")
        axes.plot([past_times[-1], *times], [past[-1, index], *forecast[:, index]], label="forecast")
        axes.set_ylabel(names[index][:20], parse_math=False)
    figure.legend(handles=panels[0, 0].lines, loc="outside upper center", ncols=2)
    return figure
