import pytest
from helpers import (
    run_training,
)


@pytest.fixture(scope="session")
def gpt_run(story_file, tmp_path_factory):
    """The run directory of a tiny GPT with a BPE tokenizer. Tests must not modify it."""
    run_directory = tmp_path_factory.mktemp("run")
    run_training(story_file, run_directory, data__tokenizer="bpe", data__vocab_size=300, train__steps=60)
    return run_directory
