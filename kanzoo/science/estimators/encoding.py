"""Encodes the columns that `parse_table` returns as model inputs in [-1, 1]."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from kanzoo.data.scaling import is_constant
from kanzoo.data.tables.categories import match_categories
from kanzoo.data.tables.dates import convert_to_days
from kanzoo.data.tables.schema import MAX_CATEGORY_COUNT

_QUANTILE_LEVELS = np.linspace(0, 1, 101)
_MEDIAN_INDEX = 50
# An asinh transform is used only if it lowers the RMS deviation from a uniform distribution by more than this.
_MIN_ASINH_IMPROVEMENT = 0.15


@dataclass
class ColumnEncoder:
    """The encoding of one column. The field names are keys of `table.json`.

    A number is clipped to `[low, high]`, optionally mapped through `asinh((x - centre) / scale)`, and rescaled to
    [-1, 1]. A category is one-hot encoded.

    Args:
        name: The column name.
        missing: The number of missing training values. If positive, a numeric column also gets an indicator input.
        levels: The categories, or `None` for a numeric column. The empty string stands for a missing value.
        low: The training minimum.
        high: The training maximum.
        typical: The training median, which replaces missing values.
        centre: The center of the asinh transform.
        scale: The scale of the asinh transform, or `None` for no transform.
        quantiles: The 101 percentiles of the training values, for plots.
    """

    name: str
    missing: int
    levels: list[str] | None = None
    low: float = 0.0
    high: float = 0.0
    typical: float = 0.0
    centre: float = 0.0
    scale: float | None = None
    quantiles: list[float] = field(default_factory=list, repr=False)

    @classmethod
    def fit(cls, name: str, column: pd.Series, allow_asinh: bool) -> "ColumnEncoder":
        """Return the encoder for the training values in `column`. `allow_asinh` allows an asinh transform."""
        missing_count = int(column.isna().sum())
        if isinstance(column.dtype, pd.CategoricalDtype):
            counts = column.astype(object).fillna("").value_counts()
            counts = counts.sort_index().sort_values(ascending=False, kind="stable")
            # A value that occurs once, such as an identifier, cannot generalize to other rows.
            return cls(name, missing_count, levels=counts.index[counts > 1][:MAX_CATEGORY_COUNT].tolist())
        values = _to_float_array(column)
        if missing_count == len(values):
            return cls(name, missing_count)
        quantiles = np.nanquantile(values, _QUANTILE_LEVELS)
        if is_constant(values[~np.isnan(values)]):
            quantiles[:] = quantiles[_MEDIAN_INDEX]
        low, high, median = quantiles[[0, -1, _MEDIAN_INDEX]].tolist()
        encoder = cls(name, missing_count, low=low, high=high, typical=median, quantiles=quantiles.tolist())
        if allow_asinh and high > low:
            encoder._select_asinh_transform(quantiles)
        return encoder

    def _select_asinh_transform(self, quantiles: np.ndarray) -> None:
        """Set `centre` and `scale` to the candidate that makes the transformed values most nearly uniform."""

        def compute_cost(candidate: tuple[float, float | None]) -> float:
            self.centre, self.scale = candidate
            deviations = self.transform(quantiles) - (2 * _QUANTILE_LEVELS - 1)
            rms_deviation = float(np.sqrt(np.mean(deviations**2)))
            return rms_deviation if self.scale is None else rms_deviation + _MIN_ASINH_IMPROVEMENT

        scales = (self.high - self.low) * 3.0 ** -np.arange(1, 9)
        # With many tied values, a smaller scale would spend the grid on the empty interval next to them.
        min_scale = np.diff(np.unique(quantiles)).min()
        candidates = itertools.product((self.low, self.typical, self.high), scales[scales >= min_scale].tolist())
        self.centre, self.scale = min([(0.0, None), *candidates], key=compute_cost)

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Map numbers to [-1, 1]."""
        # The bounds are appended so that they go through the same transform.
        values = np.append(np.clip(values, self.low, self.high), [self.low, self.high])
        if self.scale is not None:
            values = np.arcsinh((values - self.centre) / self.scale)
        low, high = values[-2:]
        return 2 * (values[:-2] - low) / (high - low or 1) - 1

    def is_used(self) -> bool:
        """Return whether the column varied in training, or had a category that repeats."""
        return bool(self.levels) or self.high > self.low

    def get_input_names(self) -> list[str]:
        if self.levels is not None:
            return [f"{self.name} = {level or 'missing'}" for level in self.levels]
        return [self.name, f"{self.name} missing"] if self.missing > 0 else [self.name]

    def count_out_of_range(self, column: pd.Series) -> int:
        """Return the number of unknown categories, or of numbers outside `[low, high]`. It is 0 if unused."""
        if self.levels is not None:
            return int((match_categories(self.levels, column) < 0).sum()) if self.levels else 0
        values = _to_float_array(column)
        return int(((values < self.low) | (values > self.high)).sum()) if self.high > self.low else 0

    def encode(self, column: pd.Series) -> np.ndarray:
        """Return the model inputs, `(rows, inputs)`, in the order of `get_input_names`."""
        if self.levels is not None:
            return (match_categories(self.levels, column)[:, None] == np.arange(len(self.levels))).astype(float)
        values = _to_float_array(column)
        is_missing = np.isnan(values)
        inputs = [self.transform(np.where(is_missing, self.typical, values))]
        if self.missing > 0:
            inputs.append(is_missing)
        return np.column_stack(inputs)


def _to_float_array(column: pd.Series) -> np.ndarray:
    is_datetime = column.dtype.kind == "M"
    return (convert_to_days(column) if is_datetime else column).to_numpy(float)
