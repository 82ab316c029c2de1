import shutil
import tracemalloc
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from text_helpers import encode_documents, encode_json_lines, load_token_ids

from kanzoo import KanzooError
from kanzoo.data.text import token_cache
from kanzoo.data.text.corpus import TextSource, load_split
from kanzoo.data.text.tokenizers import create_byte_tokenizer, train_bpe


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("KANZOO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_token_cache_is_reused_until_the_text_or_tokenizer_changes(tmp_path, cache_directory, monkeypatch):
    batch_chunks = Mock(wraps=token_cache._batch_chunks)
    monkeypatch.setattr(token_cache, "_batch_chunks", batch_chunks)
    file = tmp_path / "a.txt"
    file.write_text("aaaa")
    assert load_token_ids(file) == load_token_ids(file) == encode_documents("aaaa") and batch_chunks.call_count == 1
    file.write_text("bbbb")
    assert load_token_ids(file) == encode_documents("bbbb")
    assert len(load_token_ids(file, tokenizer=train_bpe(["bbbb"], 300))) == 2 and batch_chunks.call_count == 3


def test_token_cache_discards_failed_and_truncated_shards(tmp_path, cache_directory):
    (tmp_path / "bad.jsonl").write_bytes(encode_json_lines(["a"]) + b"{")
    with pytest.raises(KanzooError):
        load_token_ids(tmp_path / "bad.jsonl")
    assert not list(cache_directory.rglob("*.bin"))
    (tmp_path / "a.txt").write_text("abcd")
    load_token_ids(tmp_path / "a.txt")
    next(cache_directory.rglob("*.bin")).write_bytes(b"\0\0")
    assert load_token_ids(tmp_path / "a.txt") == encode_documents("abcd")


def test_tokenize_split_checks_disk_space_first(tmp_path, cache_directory, monkeypatch):
    (tmp_path / "a.txt").write_text("a" * 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1500))
    with pytest.raises(KanzooError, match=r"of disk space.*KANZOO_CACHE"):
        load_token_ids(tmp_path / "a.txt")
    assert not list(cache_directory.rglob("*.bin"))


def test_tokenize_split_uses_bounded_memory(tmp_path, cache_directory):
    (tmp_path / "big.txt").write_text("some words here " * 4_000_000)
    tracemalloc.start()
    ids = load_split(TextSource(str(tmp_path / "big.txt")), None, create_byte_tokenizer())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(ids) == 64_000_001 and peak_bytes < 24e6
