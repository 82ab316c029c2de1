import functools
import gzip
import http.server
import threading

import datasets
import numpy as np
import pytest
from text_helpers import DOCUMENTS, encode_documents, encode_json_lines, load_token_ids

from kanzoo import KanzooError
from kanzoo.data.text.corpus import TextSettings, TextSource, load_split
from kanzoo.data.text.sources import find_splits
from kanzoo.data.text.tokenizers import create_byte_tokenizer


def write_text_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(name)


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "validation.txt", "test.txt"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("Train/the-test.txt", "dev/a.txt", "data/TEST-00001.txt"),
    ],
)
def test_find_splits_infers_splits_from_paths(tmp_path, names):
    write_text_files(tmp_path, [*names, "README.md", ".DS_Store", "prepare.py"])
    assert [load_token_ids(tmp_path, split) for split in ("train", "val", None)] == [
        encode_documents(name) for name in names
    ]


def test_find_splits_reads_a_directory_without_split_names_as_one_split(tmp_path):
    write_text_files(tmp_path, ["b.txt", "a.txt", "contest.txt"])
    assert load_token_ids(tmp_path) == encode_documents("a.txt", "b.txt", "contest.txt")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["emma.txt", "the-train-robbery.txt"], "is named after a split and .*emma.txt is not"),
        (["train_test.txt"], "more than one split"),
        (["train.txt", "val.txt"], "no test split: pass --split train or validation"),
        (["a.txt", "b.jsonl.zst"], r"b\.jsonl\.zst has an unknown format"),
        (["a.txt", "chapter2"], "chapter2 has an unknown format"),
        (["photo.png"], "no corpus files"),
    ],
)
def test_find_splits_rejects_ambiguous_or_unsupported_directories(tmp_path, names, message):
    write_text_files(tmp_path, names)
    with pytest.raises(KanzooError, match=message):
        load_token_ids(tmp_path)


def test_find_splits_reads_csv_files_except_in_pipeline_version_1(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    (tmp_path / "b.csv").write_text("text\nb\n")
    assert load_token_ids(tmp_path) == encode_documents("a", "b")
    (tmp_path / "c.docx").write_text("c")
    legacy_ids = load_split(TextSettings(str(tmp_path), pipeline_version=1), None, create_byte_tokenizer())
    assert np.asarray(legacy_ids).tolist() == encode_documents("a")


def test_find_splits_loads_a_hub_dataset(monkeypatch):
    def load_dataset(name, subset):
        if (name, subset) != ("someone/stories", "short"):
            raise FileNotFoundError("not found")
        return {split: datasets.Dataset.from_dict({"body": [split, "b"]}) for split in ("train", "test")}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    for split in ("train", "test"):
        source = TextSource("someone/stories", "body", "short")
        assert np.asarray(load_split(source, split, create_byte_tokenizer())).tolist() == encode_documents(split, "b")
    with pytest.raises(KanzooError, match=r"Unknown text column 'text'.*body"):
        find_splits("someone/stories", "text", "short")
    with pytest.raises(KanzooError, match="not a local file or directory, and it failed to load as a dataset"):
        find_splits("someone/else")


def test_find_splits_downloads_a_url(tmp_path):
    (tmp_path / "corpus.jsonl.gz").write_bytes(gzip.compress(encode_json_lines(DOCUMENTS)))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}"
        assert load_token_ids(f"{base_url}/corpus.jsonl.gz") == encode_documents(*DOCUMENTS)
        with pytest.raises(KanzooError, match="Cannot download"):
            load_token_ids(f"{base_url}/missing.txt")
        server.shutdown()
