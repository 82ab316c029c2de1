"""Selects a table's held-out rows, so that duplicates stay together and every class keeps training rows."""

import numpy as np
import pandas as pd

from kanzoo.errors import KanzooError

_MAX_DESIGN_POINT_COUNT = 100
_MIN_DISTINCT_ROW_COUNT = 10
_SEED_SALT = 0x5EED


def select_held_out_rows(
    features: pd.DataFrame, target: pd.Series, stratify: bool, fraction: float, seed: int
) -> np.ndarray:
    """Return a boolean array that is true for about `fraction` of the groups of duplicate rows."""
    groups = _group_duplicates(features, target)
    # A file that was shuffled with the same seed would otherwise get a split that follows its original order.
    ranks = np.random.default_rng([seed, _SEED_SALT]).permutation(groups.max() + 1)
    if not stratify:
        return _select_lowest_ranks(groups, ranks, fraction)

    classes = pd.factorize(target, sort=True)[0]
    rows = pd.DataFrame({"group": groups, "class": classes, "class_size": np.bincount(classes)[classes]})
    # A group whose rows differ in class counts for the rarest of them.
    strata = rows.sort_values(["group", "class_size"]).drop_duplicates("group")["class"].to_numpy()
    ranks_in_stratum = pd.Series(ranks).groupby(strata).rank().to_numpy()
    stratum_sizes = np.bincount(strata)[strata]
    # Groups are held out in order of their relative rank within their class. Every class keeps its last group.
    priorities = np.where(ranks_in_stratum < stratum_sizes, (ranks_in_stratum - 0.5) / stratum_sizes, np.inf)
    held_out_count = min(max(2, round(fraction * len(ranks))), int(np.isfinite(priorities).sum()))
    if held_out_count < 2:
        raise KanzooError(f"Too few classes of {target.name!r} have two different rows, so no row can be held out.")
    return np.isin(groups, np.lexsort((ranks, priorities))[:held_out_count])


def select_version_1_rows(features: pd.DataFrame, fraction: float, seed: int) -> np.ndarray:
    """Return the rows that pipeline version 1 held out, which a comparison that started with it must keep."""
    groups = _number_distinct_rows(features)
    if groups.max() < _MAX_DESIGN_POINT_COUNT:
        groups = np.arange(len(groups))
    return _select_lowest_ranks(groups, np.random.default_rng(seed).permutation(groups.max() + 1), fraction)


def _select_lowest_ranks(groups: np.ndarray, ranks: np.ndarray, fraction: float) -> np.ndarray:
    return ranks[groups] < np.clip(round(fraction * len(ranks)), 2, len(ranks) - 2)


def _group_duplicates(features: pd.DataFrame, target: pd.Series) -> np.ndarray:
    """Return a group index for each row.

    Rows with equal features form a group, whatever their identifiers. A designed experiment has few distinct
    feature rows and its replicates are the data, so there only rows with equal targets do too.
    """
    feature_groups = _number_distinct_rows(features)
    if feature_groups.max() < _MAX_DESIGN_POINT_COUNT:
        groups = _number_distinct_rows(pd.concat([features, target], axis=1))
        return groups if groups.max() + 1 >= _MIN_DISTINCT_ROW_COUNT else np.arange(len(groups))
    names = [name for name, column in features.items() if not _is_identifier(column)]
    groups = _number_distinct_rows(features[names]) if names else feature_groups
    # With few distinct rows left, the columns that resemble identifiers may be the actual inputs.
    return groups if groups.max() + 1 >= _MAX_DESIGN_POINT_COUNT else feature_groups


def _is_identifier(column: pd.Series) -> bool:
    """Return whether the column holds text or integers, and no value twice."""
    is_integer = column.dtype.kind == "f" and bool((column % 1 == 0).all())
    return column.is_unique and (is_integer or isinstance(column.dtype, pd.CategoricalDtype))


def _number_distinct_rows(table: pd.DataFrame) -> np.ndarray:
    return pd.factorize(pd.util.hash_pandas_object(table, index=False))[0]
