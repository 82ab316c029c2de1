"""Slices token ids into windows of `context + 1` tokens: `window[:-1]` is the input and `window[1:]` the target."""

from collections.abc import Iterator

import numpy as np

from kanzoo.data.order import get_permutation, get_shuffled_indices
from kanzoo.data.text.token_files import TokenFiles

# A stream is shuffled in blocks that double in size between these bounds. Changing them changes the data order.
MIN_BLOCK_TOKENS = 1 << 22
MAX_BLOCK_TOKENS = 1 << 28


def count_shuffled_windows(ids: TokenFiles, context: int) -> int:
    """Return the number of windows in one epoch of `get_shuffled_windows`."""
    return max(1, (len(ids) - context) // context)


def get_shuffled_windows(ids: TokenFiles, context: int, positions: range, seed: int) -> np.ndarray:
    """Return the windows at `positions` of an order in which each epoch covers the text once, shuffled.

    Each epoch shifts the window boundaries by a random offset.
    """
    window_count = count_shuffled_windows(ids, context)
    offset_count = len(ids) - window_count * context
    epochs, window_indices = get_shuffled_indices(positions, window_count, seed)
    offset_by_epoch = {
        epoch: np.random.default_rng([seed, epoch, 1]).integers(offset_count) for epoch in set(epochs.tolist())
    }
    starts = window_indices * context + [offset_by_epoch[epoch] for epoch in epochs.tolist()]
    return _read_windows(ids, starts, context)


def count_block_tokens(window_count: int, context: int) -> int:
    """Return the length of the prefix that `get_block_shuffled_windows` reads for positions below `window_count`."""
    last_block = next(block for block in _iterate_blocks(context) if block.stop >= window_count)
    return last_block.stop * context + 1


def get_block_shuffled_windows(ids: TokenFiles, context: int, positions: range, seed: int) -> np.ndarray:
    """Return the windows at `positions` of an order whose first epoch visits blocks sequentially, shuffling each.

    `ids` is either the whole text or a prefix of at least `count_block_tokens(positions.stop, context)` tokens. Both
    give the same result, so a run can be extended without changing its order. Later epochs are fully shuffled.
    """
    window_count = (len(ids) - 1) // context
    windows = []
    for block_index, block in enumerate(_iterate_blocks(context)):
        block_stop = min(block.stop, window_count)
        if block.start >= min(positions.stop, window_count):
            break
        start_offset = max(positions.start, block.start) - block.start
        stop_offset = min(positions.stop, block_stop) - block.start
        if start_offset < stop_offset:
            permutation = get_permutation(block_stop - block.start, seed, block_index)
            starts = (block.start + permutation[start_offset:stop_offset]) * context
            windows.append(_read_windows(ids, starts, context))
    if later_positions := range(max(0, positions.start - window_count), positions.stop - window_count):
        windows.append(get_shuffled_windows(ids, context, later_positions, seed))
    return np.concatenate(windows)


def _iterate_blocks(context: int) -> Iterator[range]:
    """Yield the window indices of each block, indefinitely."""
    start, token_count = 0, MIN_BLOCK_TOKENS
    while True:
        block = range(start, start + max(1, token_count // context))
        yield block
        start = block.stop
        token_count = min(2 * token_count, MAX_BLOCK_TOKENS)


def _read_windows(ids: TokenFiles, starts: np.ndarray, context: int) -> np.ndarray:
    return np.stack([np.asarray(ids[start : start + context + 1], np.int64) for start in starts.tolist()])


def count_evaluation_windows(ids: TokenFiles, context: int) -> int:
    target_count = len(ids) - 1
    return (target_count + context - 1) // context


def get_evaluation_windows(ids: TokenFiles, context: int, window_indices: range, pad_token_id: int) -> np.ndarray:
    """Return windows in text order, such that every token but the first is a target exactly once.

    The last window of the text is padded with the token id `pad_token_id`.
    """
    tokens = np.asarray(ids[window_indices.start * context : window_indices.stop * context + 1], np.int64)
    padding_length = len(window_indices) * context + 1 - len(tokens)
    tokens = np.pad(tokens, (0, padding_length), constant_values=pad_token_id)
    starts = np.arange(len(window_indices)) * context
    return tokens[starts[:, None] + np.arange(context + 1)]
