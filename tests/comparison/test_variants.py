import json
import math

import pytest
from helpers import capture_error, capture_output, run_training
from safetensors.torch import load_file

import kanzoo
from kanzoo.comparison.variants import create_variants
from kanzoo.tasks.gpt import GPTJob, GPTSettings
from kanzoo.training.metrics import read_metrics


def test_create_variants_applies_basis_options():
    job = GPTJob(GPTSettings(layers=1, width=32, basis_options={"degree": 2}))
    names = [
        "dense:grid_size=8",
        "gated:rbf:grid_size=5,grid_range=[1.5,6]",
        "gated:rbf:grid_size=5,grid_range=[1,5.6]",
    ]
    variants = create_variants(job, names)
    assert [(variant.job.model.basis, variant.job.model.basis_options) for variant in variants] == [
        ("bspline", {"degree": 2, "grid_size": 8}),
        ("rbf", {"grid_size": 5, "grid_range": [1.5, 6]}),
        ("rbf", {"grid_size": 5, "grid_range": [1, 5.6]}),
        ("bspline", {"degree": 2}),
    ]
    assert len({variant.directory_name for variant in variants}) == 4


@pytest.mark.parametrize(
    ("pretrained", "names", "message"),
    [
        (None, ["dense:grid_sise=8"], "grid_size"),
        (None, ["dense:grid_range=[1"], "must have the form"),
        (None, ["dense:rbf:8"], "must have the form"),
        (None, ["dense:degree=2,3"], "must have the form"),
        ("gpt-novels-gated", ["dense"], "full, functions"),
        ("gpt-novels-gated", ["full:owner/a-b", "full:owner-a/b"], "Two models"),
    ],
)
def test_create_variants_rejects_invalid_names(pretrained, names, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        create_variants(GPTJob(GPTSettings(pretrained=pretrained)), names)


@pytest.mark.slow
def test_comparison_fine_tunes_pretrained_models(story_file, tmp_path, capsys):
    base, other, output_directory = tmp_path / "base", tmp_path / "a" / "other", tmp_path / "out"
    for directory, ffn in ((base, "gelu"), (other, "gated")):
        run_training(story_file, directory, model__ffn=ffn, model__layers=1, train__steps=1)
    command = ["compare", "gpt", f"--data.path={story_file}", f"--model.pretrained={base}", "--model.context=16"]
    command += [f"--out={output_directory}", "--train.steps=1", "--seeds=2", "--rates=1", "--variants"]
    assert "no KAN layer" in capture_error([*command, "functions"])
    assert "trained)" in capture_output(capsys, *command, f"functions:{other}")

    results = (output_directory / "results.json").read_text()
    assert str(tmp_path) not in results
    functions, full = json.loads(results)
    assert (functions["variant"], functions["twin"], full["variant"]) == ("functions:other", "full", "full")
    assert (functions["learning_rate"], full["learning_rate"]) == (1e-3, 1e-4)
    weights = load_file(other / "model" / "model.safetensors")
    coefficient_count = sum(tensor.numel() for name, tensor in weights.items() if name.endswith("coefficients"))
    assert functions["trainable_parameters"] == coefficient_count
    (row,) = read_metrics(output_directory / "full" / "rate-1-seed-0")
    assert full["values"][0] == pytest.approx(row["val_loss"] / math.log(2))

    # Another model with the same directory name must not reuse the finished runs.
    replacement = tmp_path / "b" / "other"
    run_training(story_file, replacement, model__ffn="shared", model__layers=1, train__steps=1)
    assert "model.pretrained" in capture_error([*command, f"functions:{replacement}"])


def test_compare_rejects_epochs_with_a_matched_cost(tmp_path):
    command = ["compare", "vision", "--match=flops", "--train.epochs=1", f"--out={tmp_path}"]
    assert "give --train.steps" in capture_error(command)
