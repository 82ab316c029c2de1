"""Writes the results of a comparison as JSON, a Markdown table and a plot."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from kanzoo.comparison.statistics import SummaryRow, is_higher_better
from kanzoo.files import write_atomically
from kanzoo.training.plots import save_png


def write_results(output_directory: Path, rows: Sequence[SummaryRow]) -> None:
    # The metric of a diverged run is NaN, which is not valid JSON.
    write_atomically(output_directory / "results.json", re.sub(r"\bNaN\b", "null", json.dumps(rows, indent=1)))
    write_atomically(output_directory / "results.md", format_results_table(rows))
    save_png(plot_comparison(rows), output_directory / "results.png")


def format_results_table(rows: Sequence[SummaryRow]) -> str:
    first_row = rows[0]
    header = [
        "Variant",
        "Parameters",
        f"FLOPs per {first_row['unit']}",
        "As the paper counts",
        "Steps",
        "Rate",
        "Seconds",
        f"{first_row['split'].capitalize()} {first_row['metric']}",
        "Against its baseline",
    ]
    table = [header, ["---"] * len(header), *map(_format_cells, rows)]
    notes = f"Means and 95% intervals over {len(first_row['values'])} seeds."
    if any(row["rate_at_edge"] for row in rows):
        notes += " *The best rate was the lowest or the highest that was tried."
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table) + f"\n\n{notes}\n"


def _format_cells(row: SummaryRow) -> list[str]:
    edge_marker = "*" if row["rate_at_edge"] else ""
    parameters = f"{row['parameters']:,}"
    if row.get("trainable_parameters", row["parameters"]) != row["parameters"]:
        parameters += f" ({row['trainable_parameters']:,} trained)"
    test_result = ""
    if row["twin"] is not None:
        test_result = f"{row['difference']:+.4f} ± {row['difference_interval']:.4f} ({row['twin']}): {row['verdict']}"
    return [
        row["variant"],
        parameters,
        f"{row['flops']:.3g}",
        "" if row["paper_flops"] is None else f"{row['paper_flops']:.3g}",
        f"{row['steps']:,}",
        f"{row['learning_rate']:.2g}{edge_marker}",
        f"{row['seconds']:.0f}",
        f"{row['mean']:.4f} ± {row['interval']:.4f}",
        test_result,
    ]


def plot_comparison(rows: Sequence[SummaryRow]) -> Figure:
    """Plot each variant's mean, confidence interval and seeds. Baselines are gray."""
    figure = Figure(figsize=(7, 1.2 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(rows):
        color = "0.35" if row["twin"] is None else "C0"
        axes.errorbar(row["mean"], index, xerr=row["interval"], fmt="o", color=color, capsize=4)
        axes.plot(row["values"], [index + 0.2] * len(row["values"]), "|", color=color)
    axes.set_yticks(range(len(rows)), [row["variant"] for row in rows], parse_math=False)
    direction = "higher" if is_higher_better(rows[0]["metric"]) else "lower"
    axes.set(xlabel=f"{rows[0]['split']} {rows[0]['metric']} ({direction} is better): mean, 95% interval and each seed")
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.grid(axis="x", alpha=0.3)
    return figure
