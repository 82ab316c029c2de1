"""KAN convolutions against `KANLinear` on patches and against `nn.ConvNd`."""

import pytest
import torch
import torch.nn.functional as F
from helpers import compute_relative_error, measure_saved_tensors, perturb_parameters
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import kanzoo

CONV_CLASSES = {1: (kanzoo.KANConv1d, nn.Conv1d), 2: (kanzoo.KANConv2d, nn.Conv2d), 3: (kanzoo.KANConv3d, nn.Conv3d)}


def assert_same_values_and_gradients(actual, expected, inputs):
    assert actual.shape == expected.shape
    grad = torch.randn_like(actual)
    results = [[y, *torch.autograd.grad(y, inputs, grad)] for y in (actual, expected)]
    assert max(compute_relative_error(*pair) for pair in zip(*results, strict=True)) < 1e-12


@pytest.mark.parametrize("basis", kanzoo.list_bases())
@pytest.mark.parametrize("groups", [1, 2])
def test_conv_matches_kan_linear_on_unfolded_patches(basis, groups):
    geometry = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (2, 1), "dilation": (1, 2)}
    conv = perturb_parameters(kanzoo.KANConv2d(4, 6, groups=groups, basis=basis, dtype=torch.float64, **geometry))
    if conv.knots is not None:
        conv.set_knots(conv.knots + torch.randn(4, 1))
    x = (2 * torch.randn(2, 4, 7, 6, dtype=torch.float64)).requires_grad_()
    dense = kanzoo.KANLinear(24 // groups, 6 // groups, basis=basis, dtype=torch.float64)
    group_outputs = []
    for group, patches in enumerate(F.unfold(x, **geometry).mT.chunk(groups, dim=2)):
        tensors = {"weight": conv.weight.chunk(groups)[group], "bias": conv.bias.chunk(groups)[group]}
        if conv.knots is not None:
            tensors["knots"] = conv.knots.chunk(groups)[group].repeat_interleave(6, dim=0)
        group_outputs.append(torch.func.functional_call(dense, tensors, patches))
    expected = torch.cat(group_outputs, dim=2).mT.unflatten(2, (5, 6))
    assert_same_values_and_gradients(conv(x), expected, [x, conv.weight, conv.bias])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(
    data=st.data(),
    ndim=st.integers(1, 3),
    groups=st.sampled_from([1, 2, 4]),
    batch_shape=st.sampled_from([(), (1,), (3,)]),
)
def test_conv_with_linear_weights_matches_torch_conv(data, ndim, groups, batch_shape):
    def draw_sizes(low, high):
        return data.draw(st.integers(low, high) | st.tuples(*[st.integers(low, high)] * ndim))

    padding = data.draw(st.sampled_from(["same", "valid", draw_sizes(0, 2)]))
    mode = data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    kernel_size = draw_sizes(1, 3)
    stride = 1 if padding == "same" else draw_sizes(1, 2)
    dilation = draw_sizes(1, 2)
    arguments = 4, 8, kernel_size, stride, padding, dilation, groups, True, mode
    kan_class, torch_class = CONV_CLASSES[ndim]
    kan_conv = kan_class(*arguments, base="identity").double()
    torch_conv = torch_class(*arguments).double()
    with torch.no_grad():
        kan_conv.weight.zero_()[:, : torch_conv.weight[0].numel()] = torch_conv.weight.flatten(1)
        kan_conv.bias.copy_(torch_conv.bias)
    x = torch.randn(*batch_shape, 4, *(7, 6, 5)[:ndim], dtype=torch.float64, requires_grad=True)
    assert_same_values_and_gradients(kan_conv(x), torch_conv(x), [x])
    assert kan_conv(x).is_contiguous()


def test_conv_preserves_memory_format():
    conv, x = kanzoo.KANConv2d(3, 5, 3, padding=1), torch.randn(2, 3, 6, 6)
    y = conv(x.contiguous(memory_format=torch.channels_last))
    assert y.is_contiguous(memory_format=torch.channels_last) and conv(x).is_contiguous()
    torch.testing.assert_close(y, conv(x))


def test_conv_pads_single_pixel_and_saves_only_padded_input():
    conv, x = kanzoo.KANConv2d(3, 5, 3, padding=1), torch.randn(4, 3, 16, 16, requires_grad=True)
    assert conv(torch.randn(1, 3, 1, 1)).shape == (1, 5, 1, 1)
    assert measure_saved_tensors(conv, x, apart_from=conv.parameters()) == x.nbytes * 18**2 // 16**2


def test_conv_initialization_gives_unit_variance():
    assert 0.85 < kanzoo.KANConv2d(16, 32, 3, groups=2)(torch.randn(16, 16, 12, 12)).var() < 1.15


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kanzoo.KANConv2d(3, 4, 3, groups=2), "groups=2 must divide in_channels=3"),
        (lambda: kanzoo.KANConv2d(3, 4, (3, 3, 3)), "kernel_size must be an integer or a sequence of length 2"),
        (lambda: kanzoo.KANConv2d(3, 4, 3, 2, "same"), "needs stride 1"),
        (lambda: kanzoo.KANConv2d(3, 4, 3, padding_mode="zero"), "Did you mean 'zeros'"),
        (lambda: kanzoo.KANConv2d(3, 4, 3)(torch.ones(1, 6, 5, 5)), r"takes 3 channels.*\(1, 6, 5, 5\)"),
        (lambda: kanzoo.KANConv2d(3, 4, 3)(torch.ones(1, 3, 2, 5)), "smaller than the kernel"),
    ],
)
def test_conv_rejects_invalid_arguments(call, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        call()
