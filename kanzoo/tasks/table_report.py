"""Creates the report of `kanzoo fit`, and formats it as text."""

from dataclasses import asdict
from typing import Any, TypedDict

import numpy as np
import sympy

from kanzoo import science
from kanzoo.data.tables.schema import Schema
from kanzoo.tasks.table_fit import TableFitResult
from kanzoo.tasks.tables import TableExamples

# A mean difference in loss is significant if it exceeds this many standard errors.
_SIGNIFICANT_STANDARD_ERRORS = 2


class TableReport(TypedDict):
    """The contents of report.json."""

    target: str
    rows: int
    held_out_rows: int
    rows_without_target: int
    skipped_lines: list[int]
    schema: dict[str, Any]
    # The number of missing values, and of categories, in each column that has any.
    missing_cells: dict[str, int]
    categories: dict[str, int]
    unused: list[str]
    # The metrics of each model.
    held_out: dict[str, dict[str, float]]
    # The result of a paired test of the KAN against each baseline.
    against: dict[str, str]
    formula: str | None
    latex: str | None


def create_report(examples: TableExamples, held_out: TableExamples, result: TableFitResult) -> TableReport:
    columns = result.kan.predictor_.columns
    predictions, formula = result.predictions, result.formula
    missing_counts = examples.features.isna().sum()
    return {
        "target": examples.target.name,
        "rows": len(examples.target),
        "held_out_rows": len(held_out.target),
        "rows_without_target": examples.missing_target_count,
        "skipped_lines": examples.skipped_lines,
        "schema": asdict(examples.schema),
        "missing_cells": {name: int(missing_count) for name, missing_count in missing_counts.items() if missing_count},
        "categories": {column.name: len(column.levels) for column in columns if column.levels},
        "unused": [column.name for column in columns if not column.is_used()],
        "held_out": {name: held_out.compute_metrics(values) for name, values in predictions.items()},
        "against": {
            name: _compare_with_baseline(held_out, predictions["KAN"], predictions[name]) for name in ("linear", "MLP")
        },
        "formula": None if formula is None else _format_formula(formula),
        "latex": None if formula is None else science.latex(formula),
    }


def format_report(report: TableReport) -> str:
    formula = f"{report['target']} = {report['formula']}" if report["formula"] else "No formula is offered."
    return "\n\n".join([_format_data_summary(report), _format_metrics_table(report), formula])


def _compare_with_baseline(
    examples: TableExamples, kan_predictions: np.ndarray, baseline_predictions: np.ndarray
) -> str:
    """Return the result of a paired test on the per-row losses."""
    differences = examples.compute_row_losses(kan_predictions) - examples.compute_row_losses(baseline_predictions)
    standard_error = differences.std() / np.sqrt(len(differences) - 1)
    if abs(differences.mean()) > _SIGNIFICANT_STANDARD_ERRORS * standard_error:
        return "the KAN is better" if differences.mean() < 0 else "the KAN is worse"
    return "no clear difference"


def _format_formula(formula: sympy.Expr) -> str:
    """Format `formula`, with brackets around column names that are not identifiers."""
    bracketed_symbols = {
        symbol: sympy.Symbol(f"[{symbol.name}]") for symbol in formula.free_symbols if not symbol.name.isidentifier()
    }
    return str(formula.xreplace(bracketed_symbols))


def _format_data_summary(report: TableReport) -> str:
    lines = [
        f"{report['target']}: {report['rows']:,} rows, of which {report['held_out_rows']:,} are held out.",
        Schema(**report["schema"]).format_summary(),
    ]
    if report["skipped_lines"]:
        lines.append(f"Skipped as units or totals: line {', '.join(map(str, report['skipped_lines']))}.")
    if report["rows_without_target"]:
        lines.append(f"Left out: {report['rows_without_target']:,} rows without a target.")
    if report["missing_cells"]:
        lines.append(f"Missing cells: {_format_column_counts(report['missing_cells'])}")
    if report["categories"]:
        lines.append(f"Categories: {_format_column_counts(report['categories'])}")
    if report["unused"]:
        lines.append(f"Unused, since they never vary or never repeat: {', '.join(report['unused'])}")
    return "\n".join(lines)


def _format_column_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} ({value:,})" for name, value in counts.items())


def _format_metrics_table(report: TableReport) -> str:
    lines = [f"{'held out':10}" + "".join(f"{metric:>11}" for metric in report["held_out"]["KAN"])]
    for model_name, metrics in report["held_out"].items():
        values = "".join(f"{value:11.4g}" for value in metrics.values())
        lines.append(f"{model_name:10}{values}   {report['against'].get(model_name, '')}".rstrip())
    return "\n".join(lines)
