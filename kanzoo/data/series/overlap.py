"""Locates a model's training rows in a series file that has since been edited, extended or cut."""

from collections import Counter

import numpy as np

_RUN_LENGTH = 8
_ANCHOR_COUNT = 64
_MIN_MATCH_COUNT = 2
# Any large odd number gives a polynomial hash modulo 2**64.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def _hash_runs(values: np.ndarray) -> np.ndarray:
    """Return a hash of each run of `_RUN_LENGTH` rows of `(steps, series)` values."""
    row_hashes = np.zeros(len(values), np.uint64)
    for column in values.astype(np.float32).view(np.uint32).T:
        row_hashes = (row_hashes + column) * _HASH_MULTIPLIER
    run_hashes = np.zeros(max(0, len(values) - _RUN_LENGTH + 1), np.uint64)
    for shift in range(_RUN_LENGTH):
        run_hashes = (run_hashes ^ row_hashes[shift : shift + len(run_hashes)]) * _HASH_MULTIPLIER
    return run_hashes


def compute_anchors(values: np.ndarray) -> dict[str, int]:
    """Return the hash and the first row of evenly spread runs of rows. A run that repeats locates nothing."""
    hashes, rows, counts = np.unique(_hash_runs(values), return_index=True, return_counts=True)
    anchors = sorted(zip(rows[counts == 1].tolist(), hashes[counts == 1].tolist(), strict=True))
    stride = len(anchors) // _ANCHOR_COUNT + 1
    return {f"{run_hash:016x}": row for row, run_hash in anchors[::-stride]}


def find_row_shift(values: np.ndarray, anchors: dict[str, int]) -> int | None:
    """Return how many rows later the anchored rows are in `values`, or `None` if they are not there."""
    hashes = _hash_runs(values)
    anchor_hashes = np.array([int(run_hash, 16) for run_hash in anchors], np.uint64)
    matching_rows = np.flatnonzero(np.isin(hashes, anchor_hashes)).tolist()
    shifts = [row - anchors[f"{hashes[row]:016x}"] for row in matching_rows]
    # If rows were inserted or removed, the last matches are the closest to the test rows.
    counts = Counter(shifts)
    return next((shift for shift in reversed(shifts) if counts[shift] >= _MIN_MATCH_COUNT), None)
