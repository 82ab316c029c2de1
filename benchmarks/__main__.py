"""Runs benchmark suites and prints each as a Markdown table."""

import argparse
import platform
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks import blocks, commands, first_calls, gpt, layers, science, surfaces
from benchmarks.timing import LOWER_BOUND_COLUMN, ON_GPU, Row, print_table

# Each suite takes `quick` and yields the rows of its table. Its docstring is printed above the table.
SUITES = {
    "splines": layers.time_splines,
    "bases": layers.time_bases,
    "functions": layers.time_activations,
    "convolutions": layers.time_convolutions,
    "recurrences": layers.time_recurrences,
    "first_calls": first_calls.time_first_calls,
    "training": gpt.time_training,
    "generation": gpt.time_generation,
    "blocks": blocks.compare_blocks,
    "fp8": blocks.compare_fp8_loss,
    "surfaces": surfaces.compare_bivariate_fits,
    "commands": commands.time_commands,
    "table_reading": commands.time_table_reading,
    "fitting": science.time_fitting,
    "laws": science.recover_development_formulas,
    "feynman": science.recover_feynman_formulas,
    "tables": science.compare_regressors,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"Any of: {', '.join(SUITES)}. The default is all suites.")
    parser.add_argument("--quick", action="store_true", help="Use tiny sizes, only to check that the suites run.")
    parser.add_argument("--plot", type=Path, help="An image file for a bar chart of the splines suite.")
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    hardware = (
        torch.cuda.get_device_name() if ON_GPU else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    )
    print(f"{hardware}, torch {torch.__version__}")
    for name in options.suites or SUITES:
        print(f"\n## {name}\n\n{SUITES[name].__doc__}\n", flush=True)
        rows = list(SUITES[name](options.quick))
        columns = print_table(rows)
        if name == "splines" and options.plot:
            _plot_timings(rows, columns[1:], hardware).savefig(options.plot, dpi=90)


def _get_bar_color(implementation: str) -> str:
    if implementation.startswith("kanzoo"):
        return "C0"
    return "black" if implementation == LOWER_BOUND_COLUMN else "0.65"


def _plot_timings(rows: list[Row], implementations: list[str], hardware: str) -> Figure:
    figure = Figure(figsize=(15, 3.4), layout="constrained")
    figure.suptitle(f"Cubic spline layer, forward and backward, in ms (logarithmic). {hardware}")
    colors = [_get_bar_color(name) for name in implementations]
    for axes, row in zip(figure.subplots(1, len(rows), sharey=True, squeeze=False).flat, rows, strict=True):
        # A cell starts with its time. An implementation that skipped this shape has no cell.
        times = [float(str(row.get(name, "nan")).split()[0]) for name in implementations]
        bars = axes.barh(implementations, times, color=colors, log=True)
        axes.bar_label(bars, fmt="%g", padding=2, fontsize=8)
        axes.set_title(str(row["shape"]), fontsize=10)
        positive_times = [time for time in times if time > 0]
        axes.set(xlim=(min(positive_times) / 2, 5 * max(positive_times)), ylim=(len(implementations) - 0.5, -0.5))
        axes.tick_params(axis="x", which="minor", labelbottom=False)
    return figure


if __name__ == "__main__":
    main()
