from types import SimpleNamespace

import datasets
import pytest

from kanzoo import KanzooError
from kanzoo.data.hub import is_dataset_id, load_hub_dataset
from kanzoo.data.text.sources import find_splits

DATASET_ID = "owner/name-v0.1-small"


def test_is_dataset_id_accepts_dots_and_rejects_file_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert all(map(is_dataset_id, ["Magpie-Align/Magpie-Qwen2.5-Pro-1M-v0.1", "owner/c4.en", "data/set-v1.0"]))
    for path in ["book.txt", "dta/book.TXT", "dta/book.v2.jsonl.gz", "data/book.tx", "a/b/c"]:
        with pytest.raises(KanzooError, match="No file or directory at"):
            find_splits(path)


def test_load_hub_dataset_rejects_a_cached_copy_of_another_commit(monkeypatch):
    table = SimpleNamespace(cache_files=[{"filename": f"cache/default/0.0.0/{'a' * 40}/train.arrow"}])
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, revision: {"train": table})
    assert load_hub_dataset(DATASET_ID, None, "a" * 40) == {"train": table}
    with pytest.raises(KanzooError, match="is not cached"):
        load_hub_dataset(DATASET_ID, None, "b" * 40)
