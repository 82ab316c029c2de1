import numpy as np
import pytest
from text_helpers import encode_documents, encode_json_lines

from kanzoo.data.text import holdout
from kanzoo.data.text.corpus import TextSettings, load_corpus


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("KANZOO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe"])
def test_holdout_is_excluded_from_model_and_tokenizer_training(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text(" seen" * 900 + " quiz" * 100)
    corpus = load_corpus(TextSettings(str(tmp_path / "a.txt"), tokenizer=tokenizer), context=8)
    decode = corpus.tokenizer.backend.decode
    assert decode(np.asarray(corpus.train).tolist()) == " seen" * 900
    assert decode(np.asarray(corpus.validation[1:]).tolist()) == " quiz" * 100
    assert "qu" not in corpus.tokenizer.vocabulary


@pytest.mark.parametrize("scan_token_count", [3, 10, 1000])
def test_holdout_excludes_duplicates_of_training_documents(tmp_path, cache_directory, monkeypatch, scan_token_count):
    monkeypatch.setattr(holdout, "_SCAN_TOKEN_COUNT", scan_token_count)
    documents = ["aaaa", "bbbb", "cccc", "dddd", "eeee", "aaaa", "ffff", "cccc", "ccc", "ggggg"]
    (tmp_path / "a.jsonl").write_bytes(encode_json_lines(documents))
    legacy, corpus = (
        load_corpus(TextSettings(str(tmp_path / "a.jsonl"), held_out=0.45, pipeline_version=version), context=2)
        for version in (1, 2)
    )
    assert np.asarray(corpus.validation).tolist() == encode_documents("ffff", "ccc", "ggggg")
    assert np.asarray(legacy.validation).tolist() == [*b"aaa", *encode_documents(*documents[6:])]
    assert np.array_equal(corpus.train, legacy.train) and corpus.fingerprint == legacy.fingerprint


def test_holdout_is_kept_with_a_warning_if_every_document_is_a_duplicate(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_bytes(encode_json_lines(["abcd"] * 10))
    assert len(load_corpus(TextSettings(str(tmp_path / "a.jsonl")), context=2).validation) == 6
    assert "Every held-out document also occurs in the training text" in caplog.text
