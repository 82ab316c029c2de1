"""Summarizes a comparison's runs: means, confidence intervals, and a paired t-test of each KAN against its baseline."""

import math
from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict, cast

import numpy as np
from scipy import stats

# Variants are compared by the first of these metrics that the task reports.
_METRIC_PRIORITY = ("accuracy", "rmse", "mse", "loss")
_CONFIDENCE_QUANTILE = 0.975  # For a two-sided 95% interval.


class _RunCosts(TypedDict):
    # The fields of `kanzoo.tools.flops.compute_model_costs`.
    unit: str
    flops: float
    paper_flops: float | None
    kept: float

    parameters: int
    # Results from earlier releases lack it.
    trainable_parameters: NotRequired[int]
    steps: int
    learning_rate: float
    step_seconds: float
    seconds: float
    # The split of the reported metrics: "test", or "validation" if the data has no test split.
    split: str
    # Whether `learning_rate` is the lowest or the highest of several searched. It is added after the search.
    rate_at_edge: NotRequired[bool]


class RunResult(_RunCosts):
    """The contents of a run's result.json."""

    # The validation loss, which is infinite if the run diverged.
    validation: float
    # The metrics on `split`. It is empty if the run diverged.
    figures: dict[str, float]
    identity: dict[str, object]


class SummaryRow(_RunCosts):
    """One variant in results.json. The costs are those of the first seed, except that `seconds` is the mean."""

    variant: str
    # The name of the variant's baseline, or `None` for a baseline.
    twin: str | None
    metric: str
    mean: float
    # The half-width of the 95% confidence interval of `mean`.
    interval: float
    # The metric of each seed.
    values: list[float]
    # The paired t-test against the baseline. A baseline's own row lacks these keys.
    difference: NotRequired[float]
    difference_interval: NotRequired[float]
    verdict: NotRequired[str]


def is_higher_better(metric: str) -> bool:
    return metric == "accuracy"


def compute_confidence_interval(values: np.ndarray) -> tuple[float, float]:
    """Return the mean of `values`, and the half-width of its 95% confidence interval by Student's t."""
    standard_error = np.std(values, ddof=1) / math.sqrt(len(values))
    return float(np.mean(values)), float(stats.t.ppf(_CONFIDENCE_QUANTILE, len(values) - 1) * standard_error)


def summarize_results(
    results: Mapping[str, Sequence[RunResult]],
    baseline_names: Mapping[str, str | None],
    may_differ_in_tokenizer: bool = False,
) -> list[SummaryRow]:
    """Return a row for each variant.

    Args:
        results: The runs of each variant, ordered by seed. Runs are paired by seed, which determines the data order.
        baseline_names: The name of each variant's baseline, or `None` for a baseline.
        may_differ_in_tokenizer: Whether to compare language models in bits per byte instead of the loss per token.
    """
    metric = _select_metric(results, may_differ_in_tokenizer)
    values = {name: np.array([run["figures"].get(metric, math.nan) for run in runs]) for name, runs in results.items()}
    rows = []
    for name, runs in results.items():
        baseline_name = baseline_names[name]
        mean, half_width = compute_confidence_interval(values[name])
        row = {key: value for key, value in runs[0].items() if key not in ("figures", "identity", "validation")}
        row |= {
            "variant": name,
            "twin": baseline_name,
            "metric": metric,
            "seconds": float(np.mean([run["seconds"] for run in runs])),
            "mean": mean,
            "interval": half_width,
            "values": values[name].tolist(),
        }
        if baseline_name is not None:
            difference, difference_half_width = compute_confidence_interval(values[name] - values[baseline_name])
            row |= {
                "difference": difference,
                "difference_interval": difference_half_width,
                "verdict": _describe_difference(difference, difference_half_width, metric),
            }
        rows.append(cast(SummaryRow, row))
    return rows


def _select_metric(results: Mapping[str, Sequence[RunResult]], may_differ_in_tokenizer: bool) -> str:
    reported_metrics = next((run["figures"] for runs in results.values() for run in runs if run["figures"]), {})
    if may_differ_in_tokenizer and "bits_per_byte" in reported_metrics:
        return "bits_per_byte"
    return next((metric for metric in _METRIC_PRIORITY if metric in reported_metrics), "loss")


def _describe_difference(difference: float, half_width: float, metric: str) -> str:
    """Return the test result for a mean `difference`, KAN minus baseline, whose interval has `half_width`."""
    if math.isnan(difference):
        return "a run diverged"
    if abs(difference) > half_width:
        is_better = difference > 0 if is_higher_better(metric) else difference < 0
        return "better" if is_better else "worse"
    return "no clear difference"
