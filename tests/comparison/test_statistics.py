import numpy as np
import pytest
from scipy import stats

from kanzoo.comparison.statistics import summarize_results


@pytest.mark.parametrize(
    ("metric", "values", "verdict"),
    [
        ("loss", [1.9, 2.4, 2.9], "better"),
        ("accuracy", [1.9, 2.4, 2.9], "worse"),
        ("loss", [1.5, 2.6, 2.8], "no clear difference"),
        ("loss", [1.5, np.nan, 2.8], "a run diverged"),
    ],
)
def test_summarize_results_matches_the_paired_t_test(metric, values, verdict):
    baseline_values = [2.0, 2.51, 3.0]
    runs = {
        name: [{"figures": {metric: value}, "seconds": 1} for value in metric_values]
        for name, metric_values in {"kan": values, "mlp": baseline_values}.items()
    }
    row = summarize_results(runs, {"kan": "mlp", "mlp": None})[0]
    upper_bound = stats.ttest_rel(values, baseline_values).confidence_interval().high
    assert row["verdict"] == verdict
    assert row["difference"] + row["difference_interval"] == pytest.approx(upper_bound, nan_ok=True)
