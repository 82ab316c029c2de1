import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kanzoo.data.text.token_files import TokenFiles


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.slices(30), st.slices(30))
def test_token_files_slice_like_one_array(tmp_path_factory, sizes, outer, inner):
    directory = tmp_path_factory.mktemp("shards")
    ids = np.arange(sum(sizes), dtype="<u2")
    for index, shard in enumerate(np.split(ids, np.cumsum(sizes)[:-1])):
        shard.tofile(directory / str(index))
    outer, inner = (slice(key.start, key.stop) for key in (outer, inner))
    token_files = TokenFiles(sorted(directory.iterdir()), ids.dtype)
    assert np.asarray(token_files[outer][inner]).tolist() == ids[outer][inner].tolist()
