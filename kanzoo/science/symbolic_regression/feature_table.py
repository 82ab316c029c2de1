"""Ranks dictionary entries by the fraction of a residual that each would explain if a linear fit included it."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from kanzoo.science.symbolic_regression.expression import Array

# Features whose RMS is outside this range are dropped.
_MIN_FEATURE_RMS, _MAX_FEATURE_RMS = 1e-9, 1e12
# The score of the last feature is reduced by this fraction, and the others in proportion to their index, so that
# float32 rounding cannot rank a more complex entry above an equally good simpler one.
_TIE_BREAK_PENALTY = 2e-5
# How many of the top features are considered for each match that is requested.
_SHORTLIST_FACTOR = 30


class Match(NamedTuple):
    """An entry, the fraction of the squared residual that it explains, and its least-squares coefficient."""

    explained_fraction: float
    entry_index: int
    coefficient: float


class FeatureTable:
    """Features of dictionary entries, normalized to an RMS of 1 and stored in float32.

    Args:
        features: `(entries, rows)`, simplest entry first.
        entry_indices: Each feature's index in the dictionary.
        family_indices: The index of each feature's function family.
    """

    def __init__(self, features: Array, entry_indices: Array, family_indices: Array) -> None:
        scales = np.sqrt(np.mean(features**2, axis=1))
        is_usable = np.isfinite(scales) & (scales > _MIN_FEATURE_RMS) & (scales < _MAX_FEATURE_RMS)
        self.scales = scales[is_usable]
        self.entry_indices = entry_indices[is_usable]
        self.family_indices = family_indices[is_usable]
        self.features = (features[is_usable] / self.scales[:, None]).astype(np.float32)
        self.features[np.abs(self.features) < 1e-12] = 0
        self.squared_features = self.features**2

    def find_best_matches(self, weights: Array, basis: Array, residual: Array, match_count: int) -> list[Match]:
        """Return the entries that explain most of `residual`, best first.

        A function family contributes at most `max(2, match_count // 3)` matches.

        Args:
            weights: `(rows,)`. Each feature is multiplied by these.
            basis: `(rows, columns)`. Orthonormal columns that span what the fit already includes.
            residual: `(rows,)`, orthogonal to `basis`.
            match_count: The maximum number of matches.
        """
        weight_norm = np.linalg.norm(weights)
        residual_norm = np.linalg.norm(residual)
        if not (0 < weight_norm < np.inf and 0 < residual_norm < np.inf and len(self.features)):
            return []
        unit_weights = weights / weight_norm
        directions = (np.column_stack([residual / residual_norm, basis]) * unit_weights[:, None]).astype(np.float32)
        projections = self.features @ directions
        on_residual, on_basis = projections[:, 0], projections[:, 1:]
        squared_norms = self.squared_features @ (unit_weights**2).astype(np.float32)
        # The squared norm of each weighted feature's component orthogonal to `basis`, bounded against cancellation.
        orthogonal_squared_norms = np.maximum(
            squared_norms - np.einsum("ij,ij->i", on_basis, on_basis), 1e-5 * squared_norms + 1e-30
        )
        explained_fractions = on_residual**2 / orthogonal_squared_norms

        feature_count = len(explained_fractions)
        scores = explained_fractions * (1 - _TIE_BREAK_PENALTY * np.arange(feature_count) / feature_count)
        shortlist_length = _SHORTLIST_FACTOR * match_count
        shortlist = np.argpartition(-scores, min(feature_count - 1, shortlist_length))[:shortlist_length]
        max_per_family = max(2, match_count // 3)
        family_counts: Counter[int] = Counter()
        matches: list[Match] = []
        for index in shortlist[np.argsort(-scores[shortlist])]:
            family_index = self.family_indices[index]
            family_counts[family_index] += 1
            if family_counts[family_index] > max_per_family:
                continue
            normalized_coefficient = on_residual[index] / orthogonal_squared_norms[index]
            coefficient = normalized_coefficient * residual_norm / weight_norm / self.scales[index]
            matches.append(Match(explained_fractions[index], self.entry_indices[index], coefficient))
            if len(matches) == match_count:
                break
        return matches

    def find_best_pairs(self, weights: Array, basis: Array, residual: Array, pair_count: int) -> list[tuple[int, int]]:
        """Return the pairs of entry indices that explain most of `residual`, best first.

        Two entries may explain together what neither explains alone. The arguments are as in `find_best_matches`.
        Time and memory are quadratic in the number of entries.
        """
        features = self.features * (weights / np.linalg.norm(weights))
        features -= features @ basis @ basis.T
        norms = np.linalg.norm(features, axis=1, keepdims=True)
        features = np.nan_to_num(features / np.maximum(norms, 1e-5)).astype(np.float32)
        correlations = features @ (residual / np.linalg.norm(residual)).astype(np.float32)
        gram = features @ features.T
        # Element (i, j) is what feature i explains, plus what the component of feature j orthogonal to it explains.
        explained_fractions = correlations[:, None] ** 2 + (
            (correlations - gram * correlations[:, None]) ** 2 / np.maximum(1 - gram**2, 1e-3)
        )
        best_rows = np.argsort(-explained_fractions.max(1))[:pair_count]
        return [(self.entry_indices[row], self.entry_indices[explained_fractions[row].argmax()]) for row in best_rows]
