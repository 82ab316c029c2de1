import shutil

import pytest
import torch
from helpers import run_training

import kanzoo
from kanzoo.tasks.language import LanguageTask

LAYER_COUNT = 2
STEP_COUNT = 6


def get_losses(rows):
    return torch.tensor([row["loss"] for row in rows] + [rows[-1]["val_loss"]], dtype=torch.float64)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("g++") is None, reason="compiling needs a C++ compiler")
def test_compile_runs_compiled_graphs_and_matches_eager_losses(story_file, tmp_path, monkeypatch):
    graph_outputs = []
    compile_function = torch.compile

    def compile_and_record(graph, example_inputs):
        compiled_graph = torch._dynamo.lookup_backend("inductor")(graph, example_inputs)

        def run_graph(*inputs):
            outputs = compiled_graph(*inputs)
            graph_outputs.append(outputs[0].shape)
            return outputs

        return run_graph

    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **options: compile_function(function, **options | {"backend": compile_and_record}),
    )
    settings = {"train__log_every": 1, "train__optimizer": "adamw", "train__precision": "fp32"}
    expected = run_training(story_file, tmp_path / "eager", train__compile=False, **settings)
    assert not graph_outputs
    actual = run_training(story_file, tmp_path / "compiled", train__compile=True, **settings)
    # Each step runs one graph per block, whose output is (batch, context, width), and one for the scalar loss.
    assert graph_outputs == ([(8, 16, 32)] * LAYER_COUNT + [()]) * STEP_COUNT
    assert (get_losses(expected) - get_losses(actual)).abs().max() < 1e-4
    assert kanzoo.from_pretrained(tmp_path / "compiled").config.vocab_size == 257


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU compiles by default")
def test_compile_is_off_by_default_on_a_cpu(story_file, tmp_path, monkeypatch):
    monkeypatch.delattr(torch, "compile")
    assert run_training(story_file, tmp_path)[-1]["step"] == STEP_COUNT


def test_recompute_runs_each_block_twice_and_keeps_the_losses(story_file, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    training_calls = []
    initialize_task = LanguageTask.__init__

    def record_call(module, _):
        if module.training:
            training_calls.append(module)

    def initialize_with_hooks(task, *arguments):
        initialize_task(task, *arguments)
        for block in task.get_blocks():
            block.mlp.register_forward_pre_hook(record_call)

    monkeypatch.setattr(LanguageTask, "__init__", initialize_with_hooks)
    settings = {"model__dropout": 0.1, "train__log_every": 1}
    expected = run_training(story_file, tmp_path / "stored", train__recompute=False, **settings)
    assert len(training_calls) == LAYER_COUNT * STEP_COUNT
    training_calls.clear()
    actual = run_training(story_file, tmp_path / "recomputed", train__recompute=True, **settings)
    assert len(training_calls) == 2 * LAYER_COUNT * STEP_COUNT
    assert (get_losses(expected) - get_losses(actual)).abs().max() < 1e-6
