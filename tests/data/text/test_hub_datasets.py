import json
import shutil
from types import SimpleNamespace

import datasets
import huggingface_hub
import numpy as np
import pytest
import yaml
from helpers import build_train_command, capture_error, have_equal_weights, run_training

from kanzoo.cli.main import main
from kanzoo.data.text import holdout, token_cache, windows
from kanzoo.data.text.corpus import TextSettings, load_corpus
from kanzoo.data.text.sources import find_splits
from kanzoo.data.text.tokenizers import create_byte_tokenizer

DATASET_ID = "owner/name-v0.1-small"


class FakeHub:
    """Serves one dataset of three files from a local directory, with a subdirectory for each commit."""

    def __init__(self, directory):
        self.directory = directory
        self.commits = []
        self.is_online = True
        self.load_local_builder = datasets.load_dataset_builder
        self.documents = [f"Document {row} of file {file}." for file in range(3) for row in range(600)]
        self.documents[700] = self.documents[1]
        self.add_commit()

    def add_commit(self):
        self.commits.append(f"{len(self.commits):a>40}")
        (self.directory / self.commits[-1]).mkdir(parents=True)
        for index in range(3):
            lines = (json.dumps({"text": text}) + "\n" for text in self.documents[600 * index : 600 * (index + 1)])
            (self.directory / self.commits[-1] / f"{index}.jsonl").write_text("".join(lines))

    def get_dataset_info(self, name, revision=None, **_):
        if not self.is_online:
            raise ConnectionError("offline")
        return SimpleNamespace(sha=revision or self.commits[-1])

    def load_builder(self, name, subset, revision=None):
        files = self.directory / self.get_dataset_info(name, revision).sha / "*.jsonl"
        return self.load_local_builder("json", data_files=str(files), cache_dir=self.directory / "cache")

    def load_dataset(self, name, subset, revision=None):
        builder = self.load_builder(name, subset, revision)
        builder.download_and_prepare()
        return builder.as_dataset()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path / "hub")
    monkeypatch.setenv("KANZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", hub.get_dataset_info)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets, "load_dataset_builder", hub.load_builder)
    monkeypatch.setattr(datasets, "load_dataset", hub.load_dataset)
    monkeypatch.setattr(token_cache, "_BATCH_CHUNKS", 50)
    monkeypatch.setattr(token_cache, "BATCHES_PER_SHARD", 2)
    return hub


@pytest.fixture
def large_hub(hub, monkeypatch):
    """Scale the stream's thresholds down, so that the dataset's 43,000 tokens count as a large source."""
    monkeypatch.setattr(holdout, "STREAM_PREFIX_BYTES", 2000)
    monkeypatch.setattr(windows, "MIN_BLOCK_TOKENS", 500)
    monkeypatch.setattr(windows, "MAX_BLOCK_TOKENS", 4000)
    return hub


def decode_documents(ids):
    return "".join("\n" if token == 256 else chr(token) for token in np.asarray(ids)).split("\n")[1:]


def test_interrupted_stream_raises_and_resumes_from_finished_shards(large_hub, tmp_path, monkeypatch):
    iterate = datasets.IterableDataset.iter

    def iterate_until_failure(self, batch_size):
        for batch in iterate(self, batch_size):
            if batch["text"][0].startswith("Document 512 of file 1"):
                raise ConnectionError("reset")
            yield batch

    with monkeypatch.context() as patch:
        patch.setattr(datasets.IterableDataset, "iter", iterate_until_failure)
        command = build_train_command(DATASET_ID, tmp_path / "run", data__stream=True, data__pipeline_version=1)
        for _ in range(2):
            assert "broke off (reset)" in capture_error(command)
    tokenizer = create_byte_tokenizer()
    encode = tokenizer.encode
    encoded_texts = []

    def record_and_encode(texts):
        encoded_texts.extend(texts)
        return encode(texts)

    tokenizer.encode = record_and_encode
    tokens = token_cache.tokenize_split(find_splits(DATASET_ID, stream=True)["train"], tokenizer)
    assert decode_documents(tokens.ids) == large_hub.documents
    assert (
        len(tokens.ids.files) == 18
        and 100 <= len(encoded_texts) <= 1300
        and large_hub.documents[600] not in encoded_texts
    )


@pytest.mark.parametrize("stream", [False, True])
def test_dataset_run_resumes_after_a_new_commit_and_offline(large_hub, tmp_path, stream):
    run = tmp_path / "run"
    run_training(DATASET_ID, run, data__stream=stream, train__steps=1)
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["revision"] == large_hub.commits[0]
    large_hub.add_commit()
    shutil.rmtree(tmp_path / "cache")
    main(["train", "gpt", f"--resume={run}", "--train.steps=2"])
    changed_revision = f"--data.revision={large_hub.commits[1]}"
    assert "Cannot resume: the text" in capture_error(["train", "gpt", "--resume", run, changed_revision])
    large_hub.is_online = False
    main(["train", "gpt", f"--resume={run}", "--train.steps=3"])
    assert (run / "checkpoints" / "step-000000003").is_dir()


def test_stream_tokenizes_only_what_the_run_needs(large_hub, tmp_path):
    run_training(DATASET_ID, tmp_path / "run", data__stream=True)
    cached_token_count = sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*.bin")) // 2
    assert 6 * 8 * 16 < cached_token_count < 8000


def test_stream_checks_disk_space_for_what_the_run_needs(large_hub, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    command = build_train_command(DATASET_ID, tmp_path / "run", data__stream=True, train__steps=10**7)
    assert "about 2.56 GB of disk space" in capture_error(command) and not list((tmp_path / "cache").rglob("*.bin"))


def test_extended_streamed_run_equals_an_uninterrupted_run(large_hub, tmp_path):
    settings = {"data__stream": True, "train__warmup": 0, "train__decay": 0, "train__batch_size": 32}
    run_training(DATASET_ID, tmp_path / "extended", train__steps=2, **settings)
    main(["train", "gpt", f"--resume={tmp_path / 'extended'}", "--train.steps=9"])
    shutil.rmtree(tmp_path / "cache")
    run_training(DATASET_ID, tmp_path / "uninterrupted", train__steps=9, **settings)
    assert have_equal_weights(tmp_path / "extended", tmp_path / "uninterrupted")


def test_stream_order_is_independent_of_run_length(large_hub):
    settings = TextSettings(DATASET_ID, stream=True)
    window_counts = [1, 31, 32, 900, 1500, 2600, 6000]
    prefixes = [load_corpus(settings, 16, window_count) for window_count in window_counts]
    full_corpus = load_corpus(settings, 16)
    expected = full_corpus.get_training_windows(16, range(6000), seed=3)
    for window_count, prefix in zip(window_counts, prefixes, strict=True):
        positions = range(window_count // 2, window_count)
        assert np.array_equal(prefix.get_training_windows(16, positions, seed=3), expected[positions])
        assert prefix.fingerprint == full_corpus.fingerprint and np.array_equal(
            prefix.validation, full_corpus.validation
        )


def test_stream_validation_documents_are_never_trained_on(large_hub):
    corpus = load_corpus(TextSettings(DATASET_ID, stream=True), 16)
    assert decode_documents(corpus.validation) == large_hub.documents[:10]
    assert decode_documents(corpus.train) == large_hub.documents[10:700] + large_hub.documents[701:]


def test_run_without_a_pipeline_version_resumes_with_version_1(large_hub, tmp_path):
    config_file = tmp_path / "run" / "config.yaml"
    run_training(DATASET_ID, config_file.parent, data__stream=True, data__pipeline_version=1, train__steps=1)
    config = yaml.safe_load(config_file.read_text())
    del config["data"]["pipeline_version"], config["data"]["revision"]
    config_file.write_text(yaml.safe_dump(config))
    main(["train", "gpt", f"--resume={config_file.parent}", "--train.steps=2"])
    assert yaml.safe_load(config_file.read_text())["data"]["pipeline_version"] == 1


def test_stream_in_pipeline_version_1_keeps_the_unstreamed_order(large_hub):
    legacy = load_corpus(TextSettings(DATASET_ID, stream=True, pipeline_version=1), 16, window_count=8)
    unstreamed = load_corpus(TextSettings(DATASET_ID), 16)
    assert np.array_equal(*(corpus.get_training_windows(16, range(8), seed=0) for corpus in (legacy, unstreamed)))
