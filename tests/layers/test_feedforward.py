import pytest

import kanzoo
from kanzoo.layers.feedforward import FFN_KINDS, FeedForwardFactory


@pytest.mark.parametrize("basis", kanzoo.list_bases())
@pytest.mark.parametrize("model_size", [128, 384, 768, 1600])
@pytest.mark.parametrize("bias", [False, True])
def test_find_matching_hidden_size_matches_budget_within_two_percent(basis, model_size, bias):
    factory = FeedForwardFactory(model_size, basis, bias=bias)
    kinds = [kind for kind in FFN_KINDS if kind != "single"]
    parameter_counts = [factory.count_parameters(kind, factory.find_matching_hidden_size(kind)) for kind in kinds]
    assert max(parameter_counts) <= 1.02 * min(parameter_counts)
    assert abs(parameter_counts[0] / (8 * model_size**2) - 1) < 0.02
