import pytest
import torch
from helpers import compute_relative_error, perturb_parameters, run_training

import kanzoo
from kanzoo.tasks.gpt import GPTSettings
from kanzoo.training.optimizers import BatchedMuon, create_optimizers, get_parameters
from kanzoo.training.settings import TrainSettings


def test_batched_muon_matches_torch_muon():
    initial_weights = [torch.randn(shape) for shape in [(8, 24), (8, 24), (24, 8), (16, 16)]]
    gradients_by_step = [[torch.randn_like(weight) for weight in initial_weights] for _ in range(3)]

    def compute_updates(optimizer_class):
        weights = [torch.nn.Parameter(weight.clone()) for weight in initial_weights]
        optimizer = optimizer_class(weights, lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
        for gradients in gradients_by_step:
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient.clone()
            optimizer.step()
        return [weight - initial_weight for weight, initial_weight in zip(weights, initial_weights, strict=True)]

    for actual, expected in zip(compute_updates(BatchedMuon), compute_updates(torch.optim.Muon), strict=True):
        # torch runs the Newton-Schulz iteration in bf16.
        assert compute_relative_error(actual, expected) < 0.03


@pytest.mark.parametrize("tie_embeddings", [True, False])
def test_create_optimizers_assigns_only_block_matrices_to_muon(tie_embeddings):
    config = GPTSettings(ffn=["dense", "gated"], tie_embeddings=tie_embeddings).create_config()
    model = perturb_parameters(kanzoo.KANGPTForCausalLM(config))
    names = {parameter: name for name, parameter in model.named_parameters()}
    muon_names, adamw_names = (
        [names[parameter] for parameter in get_parameters(optimizer)]
        for optimizer in create_optimizers(model, model.lm_head, TrainSettings())
    )
    assert sorted(muon_names + adamw_names) == sorted(names.values())
    keywords = ("norm", "embed", "lm_head", "coefficients")
    assert set(adamw_names) == {name for name in names.values() if any(keyword in name for keyword in keywords)}


def test_function_rate_scales_only_the_coefficient_updates(story_file, tmp_path):
    def train_block(function_rate):
        # Two steps, because the first updates only the last layer, which is initialized to zero.
        settings = {"train__steps": 2, "model__ffn": "gated", "train__function_rate": function_rate}
        run_training(story_file, tmp_path / str(function_rate), **settings)
        return kanzoo.from_pretrained(tmp_path / str(function_rate)).model.layers[0].mlp

    base_block, scaled_block = train_block(1), train_block(4)
    torch.testing.assert_close(scaled_block.between.coefficients[1:], 4 * base_block.between.coefficients[1:])
    assert base_block.between.coefficients[1:].any()
    assert torch.equal(base_block.up.weight, scaled_block.up.weight)
