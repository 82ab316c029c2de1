import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import kanzoo
from kanzoo.tasks.gpt import GPTSettings
from kanzoo.tasks.vision import ClassifierSettings
from kanzoo.tools.example_inputs import create_example_input
from kanzoo.tools.flops import compute_model_costs


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: ClassifierSettings(unit="plain").build_model(8, 3, ["a", "b"]),
        lambda: ClassifierSettings("vit", ffn="gelu").build_model(8, 3, ["a", "b"]),
        lambda: kanzoo.KANGPTForCausalLM(GPTSettings(ffn="swiglu").create_config()),
    ],
)
def test_flops_match_torch_flop_counter(build_model):
    model = build_model().eval()
    inputs = create_example_input(model)
    token_count = inputs.shape[1] if model.can_generate() else 1
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(inputs)
    # torch counts the masked half of causal attention too.
    assert compute_model_costs(model, 2 * token_count).flops == pytest.approx(
        counter.get_total_flops() / token_count, rel=0.01
    )


def test_paper_flops_follow_the_published_formula():
    costs = compute_model_costs(kanzoo.KAN([7, 3], grid_size=5, degree=3))
    assert costs.paper_flops == 5 * 7 + 7 * 3 * (9 * 3 * (5 + 1.5 * 3) + 2 * 5 - 2.5 * 3 + 3)
    assert compute_model_costs(kanzoo.KAN([7, 3], basis="rbf")).paper_flops is None
