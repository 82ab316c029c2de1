"""Matches categories and class labels by value, so that `2` is `2.0` and `OSLO` is `Oslo`."""

import re
import unicodedata
from collections import Counter
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa

from kanzoo.data.tables.cells import factorize_text

_BOOLEAN_VALUES = {"true": "1", "false": "0"}


def parse_categories(text: pa.ChunkedArray) -> pd.Categorical:
    """Return the cells as categories, with empty cells as missing values. `2.0` becomes `2` if both occur."""
    codes, distinct_text = factorize_text(text)
    spellings = set(distinct_text)
    labels = []
    for label in distinct_text:
        match = re.fullmatch(r"(-?\d+)[.,]0+", label)
        labels.append(match[1] if match and match[1] in spellings else label.replace("\u00a0", " ") or None)
    label_codes, categories = pd.factorize(np.array(labels, dtype=object))
    return pd.Categorical.from_codes(label_codes[codes], categories)


def match_categories(known_labels: list[str], column: pd.Series) -> np.ndarray:
    """Return the index in `known_labels` of each cell, or -1. The label `""` stands for a missing value.

    A cell matches the label with the same spelling, or else the only label with the same value.
    """
    exact_indices = {label: index for index, label in enumerate(known_labels)}
    keys = [_compute_value_key(label) for label in known_labels]
    key_counts = Counter(keys)
    value_indices = {key: index for index, key in enumerate(keys) if key_counts[key] == 1}
    codes, labels = pd.factorize(column)
    # pandas gives a missing value the code -1, which selects the last index.
    labels = [*map(str, labels), ""]
    return np.array([exact_indices.get(label, value_indices.get(_compute_value_key(label), -1)) for label in labels])[
        codes
    ]


def _compute_value_key(label: str) -> str | Decimal:
    folded = unicodedata.normalize("NFKC", label).casefold().strip()
    folded = _BOOLEAN_VALUES.get(folded, folded)
    return Decimal(folded.replace(",", ".")) if re.fullmatch(r"[-+]?\d+([.,]\d*)?", folded) else folded
