"""The modules from which convolutional units are built."""

import torch
import torch.nn.functional as F

from kanzoo.layers.conv_units import HaarBands


def test_haar_bands_match_orthonormal_filter_bank():
    x, signs = torch.randn(2, 3, 6, 5), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    filters = [torch.outer(vertical, horizontal).expand(3, 1, 2, 2) / 2 for vertical in signs for horizontal in signs]
    expected = torch.cat([F.conv2d(x, kernel, groups=3) for kernel in filters], dim=1)
    torch.testing.assert_close(HaarBands()(x)[..., :-1, :-1], expected)
