import pytest
from helpers import (
    capture_error,
)


@pytest.mark.parametrize(
    ("unknown_option", "expected"),
    [
        ("train.lr", "train.learning_rate"),
        ("lr", "train.learning_rate"),
        ("train.max_grad_norm", "train.clip"),
        ("max_grad_norm", "train.clip"),
        ("train.max-grad-norm", "train.clip"),
        ("max-grad-norm", "train.clip"),
        ("train.gradient_checkpointing", "train.recompute"),
        ("gradient_checkpointing", "train.recompute"),
        ("train.gradient-checkpointing", "train.recompute"),
        ("gradient-checkpointing", "train.recompute"),
        ("model.hidden_size", "model.width"),
        ("batch-size", "train.batch_size"),
        ("output_dir", "out"),
    ],
)
def test_parser_suggests_the_option_for_a_standard_term(unknown_option, expected):
    message = capture_error(["train", "gpt", f"--{unknown_option}", "1"])
    assert message == f"error: Unknown option {unknown_option!r}. Did you mean {expected!r}?"


def test_parser_suggests_the_option_for_a_standard_term_in_a_config_file(tmp_path):
    (tmp_path / "a.yaml").write_text("train: {lr: 0.1}")
    assert "Did you mean 'train.learning_rate'" in capture_error(["compare", "table", "--config", tmp_path / "a.yaml"])


def test_parser_does_not_suggest_an_internal_option():
    assert "'_load_config'" not in capture_error(["train", "gpt", "--load_config=demo"])
