"""KAT is timm's ViT with other feed-forward blocks, so timm is the reference for everything but those blocks."""

import pytest
import torch
import torch.nn.functional as F
from helpers import perturb_parameters
from torch import nn

import kanzoo
from kanzoo.layers.kat import TermwiseRationalActivation


class ReferenceRational(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight_numerator = nn.Parameter(torch.randn(1, 6))
        self.weight_denominator = nn.Parameter(torch.randn(8, 4))

    def forward(self, x):
        powers = x[..., None] ** torch.arange(6)
        denominators = self.weight_denominator.repeat_interleave(x.shape[-1] // 8, dim=0)
        return (powers * self.weight_numerator).sum(-1) / (1 + (powers[..., 1:5] * denominators).abs().sum(-1))


@pytest.fixture
def source_model(tmp_path):
    vision_transformer = pytest.importorskip("timm.models.vision_transformer")
    model = vision_transformer.VisionTransformer(8, 4, num_classes=5, embed_dim=128, depth=2, num_heads=2, mlp_ratio=1)
    for block in model.blocks:
        layers = {"act1": ReferenceRational(), "fc1": block.mlp.fc1, "act2": ReferenceRational(), "fc2": block.mlp.fc2}
        block.mlp = nn.Sequential()
        for name, layer in layers.items():
            block.mlp.add_module(name, layer)
    torch.save(perturb_parameters(model).double().state_dict(), tmp_path / "kat.pth")
    return model.eval()


def test_imported_kat_matches_its_source_and_reloads(source_model, tmp_path):
    x = torch.randn(3, 3, 8, 8, dtype=torch.float64)
    model = kanzoo.import_weights(tmp_path / "kat.pth", "kat")
    torch.testing.assert_close(model(x).logits, source_model(x))
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(kanzoo.from_pretrained(tmp_path / "saved")(x).logits, source_model(x))


def test_kat_importer_rejects_tensors_that_it_cannot_use(source_model, tmp_path):
    torch.save(source_model.state_dict() | {"blocks.0.ls1.gamma": torch.ones(128)}, tmp_path / "scaled.pth")
    with pytest.raises(kanzoo.KanzooError, match=r"also holds blocks\.0\.ls1\.gamma"):
        kanzoo.import_weights(tmp_path / "scaled.pth", "kat")
    with pytest.raises(kanzoo.KanzooError, match="pass source='kat'"):
        kanzoo.import_weights(tmp_path / "kat.pth", "fastkan")


def test_termwise_rational_starts_as_its_activation_and_trains_every_coefficient():
    layer = TermwiseRationalActivation(2, basis="rational", init="silu")
    x = torch.linspace(-3, 2, 40).view(20, 2)
    torch.testing.assert_close(layer(x), F.silu(x), atol=1e-3, rtol=0)
    torch.testing.assert_close(layer.evaluate_functions(x)[:, 0], layer(x))
    layer(x).sum().backward()
    assert layer.coefficients.grad.all()
