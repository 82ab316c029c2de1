"""A basis that a user registers works in every layer and model."""

import pytest
import torch
from helpers import run_training

import kanzoo
from kanzoo.tasks.vision import ClassifierSettings


@pytest.fixture
def toy_basis(private_registry):
    @kanzoo.register_basis("toy")
    class SigmoidBasis(kanzoo.Basis):
        function_count: int = 3

        @property
        def size(self):
            return self.function_count

        def functions(self, x):
            return [50 * torch.sigmoid(2 * (x - k + 1)) for k in range(self.function_count)]


@pytest.mark.usefixtures("toy_basis")
def test_registered_basis_works_in_every_layer_and_model(story_file, tmp_path):
    assert "toy" in kanzoo.list_bases()
    x = torch.randn(512, 32)
    options = {"basis": "toy", "function_count": 4}
    for layer in (
        kanzoo.KANLinear(32, 32, **options),
        kanzoo.KANBivariate(32, 32, **options),
        kanzoo.KANActivation(32, **options),
        kanzoo.KANConv1d(512, 512, 1, **options),
        kanzoo.KAN([32, 32, 32], **options),
        kanzoo.convert_basis(kanzoo.KANLinear(32, 32), **options).layer,
    ):
        assert 0.5 < layer(x).std(0).mean() < 1.5
        layer(x).square().mean().backward()
        assert all(parameter.grad.abs().sum() > 0 for parameter in layer.parameters())
    for layer_class in (kanzoo.KANRNN, kanzoo.KANGRU, kanzoo.KANLSTM, kanzoo.TKAN):
        recurrent = layer_class(32, 4, **options)
        assert recurrent(x[:5])[0].isfinite().all() and "'toy'" in repr(recurrent)
    for classifier_settings in ({"unit": ["dense", "shared", "multiresolution"]}, {"architecture": "vit"}):
        classifier = ClassifierSettings(basis="toy", **classifier_settings).build_model(8, 1, ["a", "b"])
        assert classifier(torch.randn(2, 1, 8, 8)).logits.isfinite().all() and "'toy'" in repr(classifier)
    settings = {"model__ffn": "[dense,shared,gated,single]", "model__layers": 4, "model__kan_attention": True}
    metrics = run_training(
        story_file, tmp_path, model__basis="toy", model__basis_options__function_count=4, train__steps=20, **settings
    )
    assert metrics[-1]["loss"] < metrics[0]["loss"]
    assert kanzoo.from_pretrained(tmp_path).config.basis_options == {"base": "silu", "function_count": 4}
