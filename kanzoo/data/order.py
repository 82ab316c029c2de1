"""The order of training examples. It depends only on the seed and the position, so resuming needs no sampler state."""

from functools import lru_cache

import numpy as np


def get_shuffled_indices(positions: range, example_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the epoch and the example index at each of `positions` in an infinite sequence of shuffled epochs."""
    epochs, indices = np.divmod(np.arange(positions.start, positions.stop), example_count)
    for epoch in np.unique(epochs):
        is_in_epoch = epochs == epoch
        indices[is_in_epoch] = get_permutation(example_count, seed, int(epoch))[indices[is_in_epoch]]
    return epochs, indices


@lru_cache(maxsize=2)
def get_permutation(example_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(example_count)
