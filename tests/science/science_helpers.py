"""Data and models that the tests of `kanzoo.science` share."""

import copy
import functools
import math

import torch

import kanzoo
from kanzoo import science


def compute_target(x):
    """Return `exp(sin(pi * x1) + x2^2)` with shape `(rows, 1)`."""
    return torch.exp(torch.sin(math.pi * x[:, :1]) + x[:, 1:2] ** 2)


def sample_points(row_count, column_count=2):
    """Return float64 samples that are uniform in [-1, 1]."""
    return torch.rand(row_count, column_count, dtype=torch.float64) * 2 - 1


def get_sparse_model():
    """Return a copy of a KAN that was fitted to `compute_target` with sparsity penalties, and its training inputs."""
    return copy.deepcopy(_fit_sparse_model())


@functools.cache
def _fit_sparse_model():
    # The fit runs only once per process, so it must not change the random state of the test that triggers it.
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = kanzoo.KAN([3, 4, 1], grid_size=5)
        x = sample_points(600, 3)
        science.fit(model, x, compute_target(x), l1=1e-3, entropy=5e-3)
    return model, x


def _create_stack():
    return kanzoo.KAN([3, 2, 1]), torch.randn(50, 3)


def _create_gpt():
    config = kanzoo.KANGPTConfig(
        ffn=["gated", "dense", "shared"],
        num_hidden_layers=3,
        hidden_size=16,
        num_attention_heads=2,
        max_position_embeddings=64,
        tie_word_embeddings=True,
        vocab_size=257,
        bos_token_id=256,
        eos_token_id=256,
    )
    return kanzoo.KANGPTForCausalLM(config), torch.randint(257, (4, 16))


def _create_rnn():
    config = kanzoo.KANRNNConfig(cell="gru", num_hidden_layers=1, hidden_size=4, embedding_size=4, vocab_size=9)
    return kanzoo.KANRNNForCausalLM(config), torch.randint(9, (8, 16))


def _create_convnet():
    config = kanzoo.KANConvNetConfig(widths=[4, 4], unit=["shared", "dense"])
    return kanzoo.KANConvNetForImageClassification(config), torch.randn(4, 3, 8, 8)


# Each factory returns a model and a batch of inputs for it.
MODEL_FACTORIES = {"stack": _create_stack, "gpt": _create_gpt, "rnn": _create_rnn, "convnet": _create_convnet}
