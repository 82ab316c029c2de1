import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kanzoo.data.text.windows import (
    count_evaluation_windows,
    get_block_shuffled_windows,
    get_evaluation_windows,
    get_shuffled_windows,
)


@given(length=st.integers(9, 200), context=st.integers(1, 8), seed=st.integers(0, 99))
def test_shuffled_windows_are_contiguous_and_do_not_repeat_within_an_epoch(length, context, seed):
    ids = np.arange(length)
    window_count = max(1, length // context - 1)
    windows = get_shuffled_windows(ids, context, range(3 * window_count), seed)
    assert (np.diff(windows) == 1).all()
    assert all(len(np.unique(epoch_windows[:, 1:])) == window_count * context for epoch_windows in np.split(windows, 3))
    assert np.array_equal(
        get_shuffled_windows(ids, context, range(1, 2 * window_count), seed), windows[1 : 2 * window_count]
    )


def test_shuffled_windows_differ_between_epochs_and_seeds():
    first_epoch, second_epoch = np.split(get_shuffled_windows(np.arange(808), 8, range(200), seed=0), 2)
    reseeded_epoch = get_shuffled_windows(np.arange(808), 8, range(100), seed=1)
    assert (first_epoch[:, 0] // 8 != second_epoch[:, 0] // 8).mean() > 0.9
    assert (first_epoch[:, 0] // 8 != reseeded_epoch[:, 0] // 8).mean() > 0.9


@given(length=st.integers(9, 300), context=st.integers(1, 8))
def test_block_shuffled_windows_cover_the_first_epoch_once(length, context):
    window_count = (length - 1) // context
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kanzoo.data.text.windows.MIN_BLOCK_TOKENS", 20)
        result = get_block_shuffled_windows(np.arange(length), context, range(2 * window_count), seed=0)
    assert len(result) == 2 * window_count and (np.diff(result) == 1).all()
    assert sorted(result[:window_count, 0]) == list(range(0, window_count * context, context))


@given(length=st.integers(2, 100), context=st.integers(1, 20))
def test_evaluation_windows_target_every_token_once(length, context):
    ids = np.arange(1, length + 1)
    window_indices = range(count_evaluation_windows(ids, context))
    targets = get_evaluation_windows(ids, context, window_indices, pad_token_id=0)[:, 1:].flatten()
    assert targets[targets > 0].tolist() == ids[1:].tolist()
