"""The basis that a `state_dict` records, and its check on loading."""

import copy
import io

import pytest
import torch
from helpers import perturb_parameters
from torch import nn

import kanzoo


def save_and_load(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("create_layer", "saved_options", "options", "message"),
    [
        (kanzoo.KANLinear, {}, {"basis": "rbf"}, "basis='bspline' for 0, but the KANLinear has basis='rbf'"),
        (kanzoo.KANLinear, {"grid_range": (0, 1)}, {}, r"grid_range=\[0, 1\]"),
        (kanzoo.KANLinear, {"grid_size": 5, "degree": 2}, {}, "grid_size=5, degree=2"),
        (kanzoo.KANLinear, {"base": "relu"}, {}, "base='relu'"),
        (kanzoo.KANLinear, {"basis": "rbf"}, {"basis": "uneven_bspline"}, "basis='rbf'"),
        (kanzoo.KANGRU, {"basis": "legendre"}, {"basis": "chebyshev"}, "basis='legendre'"),
        (kanzoo.WavKANLinear, {"wavelet": "dog"}, {}, "wavelet='dog'"),
        (
            lambda feature_count, _, **options: kanzoo.KANActivation(feature_count, **options),
            {"init": "silu"},
            {},
            "base='silu'",
        ),
        (
            lambda feature_count, _, **options: kanzoo.KANActivation(feature_count, **options),
            {"grid_size": 6},
            {"basis": "rational"},
            "bspline",
        ),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_state_dict_rejects_different_basis(create_layer, saved_options, options, message, strict):
    saved, model = nn.Sequential(create_layer(3, 2, **saved_options)), nn.Sequential(create_layer(3, 2, **options))
    expected = copy.deepcopy(model.state_dict())
    with pytest.raises(kanzoo.KanzooError, match=message):
        model.load_state_dict(save_and_load(saved.state_dict()), strict=strict)
    torch.testing.assert_close(model.state_dict(), expected)


def test_state_dict_without_metadata_loads():
    saved, layer = kanzoo.KANLinear(3, 2), kanzoo.KANLinear(3, 2)
    layer.load_state_dict(dict(saved.state_dict()))
    assert list(saved.state_dict()) == ["weight", "bias"] and torch.equal(layer.weight, saved.weight)


@pytest.mark.parametrize("has_metadata", [True, False])
def test_state_dict_loads_after_adapt_grid(has_metadata):
    def create_model():
        convolution = kanzoo.KANConv1d(4, 2, 1, groups=2)
        return nn.Sequential(kanzoo.KANLinear(3, 4), kanzoo.KANActivation(4, groups=2), convolution)

    saved, model, x = perturb_parameters(create_model()), create_model(), torch.randn(200, 4, 3)
    kanzoo.science.adapt_grid(saved, x)
    state_dict = save_and_load(saved.state_dict())
    model.load_state_dict(state_dict if has_metadata else dict(state_dict))
    assert torch.equal(model(x), saved(x))


def test_state_dict_error_after_extend_grid_names_grid_size():
    saved, x = kanzoo.KANLinear(3, 2), torch.randn(200, 3)
    kanzoo.science.extend_grid(saved, x, grid_size=9)
    with pytest.raises(kanzoo.KanzooError, match="state_dict has grid_size=9"):
        kanzoo.KANLinear(3, 2).load_state_dict(saved.state_dict())
    layer = kanzoo.KANLinear(3, 2, grid_size=9)
    layer.load_state_dict(saved.state_dict())
    assert torch.equal(layer(x), saved(x))
