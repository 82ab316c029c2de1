import pytest
import torch
from helpers import perturb_parameters

import kanzoo


@pytest.mark.parametrize("channel_dim", [1, -2])
def test_channel_dim_matches_transposed_input(channel_dim):
    reference = perturb_parameters(kanzoo.KANActivation(4, groups=2), 0.3)
    layer = kanzoo.KANActivation(4, groups=2, channel_dim=channel_dim)
    layer.load_state_dict(reference.state_dict())
    x, gate = torch.randn(2, 4, 5), torch.randn(5)
    torch.testing.assert_close(layer(x, gate), reference(x.mT).mT * gate)
    assert layer(x).is_contiguous()
    with pytest.raises(kanzoo.KanzooError, match=f"4 features on axis {channel_dim}"):
        layer(x.mT)


def test_init_takes_setting():
    layer = kanzoo.KANActivation(3, init="leaky_relu(0.2)")
    x = torch.randn(5, 3)
    for actual in (layer(x), layer.evaluate_initial_activation(x)):
        torch.testing.assert_close(actual, torch.where(x > 0, x, 0.2 * x))
    with pytest.raises(kanzoo.KanzooError, match="needs its negative_slope"):
        kanzoo.KANActivation(3, init="leaky_relu")
