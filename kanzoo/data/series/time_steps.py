"""Finds the step of a series from its times: a number, a duration or a calendar step."""

import warnings

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

type Step = float | pd.DateOffset

# One zone for each set of daylight-saving rules in wide use. US zones switch at different UTC times.
DAYLIGHT_SAVING_ZONES = (
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "America/New_York", "America/Los_Angeles"),
    *("Australia/Sydney", "Pacific/Auckland", "America/Santiago", "Asia/Jerusalem"),
)
# Fractional times, such as months written as 2020.08 and 2020.17, are rounded in files.
STEP_TOLERANCE = 0.15
_PROBE_LENGTH = 8


def find_step(times: pd.Index) -> tuple[Step, np.ndarray]:
    """Return the step that fits most of the sorted `times`, and the indices of the times that do not follow by it."""
    if not isinstance(times, pd.DatetimeIndex):
        differences = np.diff(times)
        step = np.quantile(differences, 0.5, method="lower").item()
        is_regular = (np.abs(differences - step) <= STEP_TOLERANCE * step) & (differences > 0)
        if (differences % 1 == 0).all():
            return step, np.flatnonzero((differences != step) | ~is_regular) + 1
        return float(differences[is_regular].mean()) if is_regular.any() else step, np.flatnonzero(~is_regular) + 1
    results = []
    for offset in _list_candidate_steps(times):
        with warnings.catch_warnings(action="ignore", category=pd.errors.PerformanceWarning):
            is_irregular = (times[:-1] + offset != times[1:]) | (times[:-1] == times[1:])
        results.append((offset, np.flatnonzero(is_irregular) + 1))
        if not is_irregular.any():
            break
    return min(results, key=lambda result: len(result[1]))


def _list_candidate_steps(times: pd.DatetimeIndex) -> list[pd.DateOffset]:
    # A calendar step shows in the whole series or, if that has a gap, in a short run at one of its ends.
    runs = [times, times[:_PROBE_LENGTH], times[-_PROBE_LENGTH:]]
    steps = [step for run in runs if (step := pd.DatetimeIndex(run, freq="infer").freq) is not None]
    duration = pd.Series(times).diff().quantile(0.5, interpolation="lower")
    if duration.days >= 28:
        # In a shorter month, `day` selects the last day.
        steps.append(pd.DateOffset(months=round(duration.days / 30.44), day=int(times.day.max())))
    elif 13 <= duration.days <= 17:
        steps += [pd.offsets.SemiMonthBegin(), pd.offsets.SemiMonthBegin(day_of_month=16), pd.offsets.SemiMonthEnd()]
    if times.tz is not None and duration >= pd.Timedelta(hours=23):
        steps.append(pd.DateOffset(days=round(duration / pd.Timedelta(days=1))))
    return [*steps, to_offset(duration)]


def is_evenly_spaced(times: pd.Index) -> bool:
    """Return whether the `times`, in any order, are distinct and follow each other by one step."""
    return len(times) > 1 and len(find_step(times.sort_values())[1]) == 0
