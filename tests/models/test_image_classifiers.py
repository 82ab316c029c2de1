"""`KANConvNetForImageClassification` and `KANViTForImageClassification`."""

import pytest
import torch
from helpers import perturb_parameters
from transformers import AutoModelForImageClassification, ViTConfig, ViTForImageClassification

import kanzoo
from kanzoo.cli.train import read_settings
from kanzoo.layers.conv_units import FLAT_UNIT_KINDS, UNIT_KINDS
from kanzoo.layers.feedforward import FFN_KINDS
from kanzoo.tasks.vision import ClassifierSettings

VARIANTS = [
    *(
        {"architecture": name, "unit": unit, "widths": [8, 16]}
        for name in ("small", "vgg", "resnet")
        for unit in UNIT_KINDS
    ),
    *({"architecture": "flat", "unit": unit, "widths": [24]} for unit in FLAT_UNIT_KINDS),
    {"architecture": "resnet", "unit": ["dense", "shared"], "widths": [8, 16], "depths": [0, 2], "stem_stride": 4},
    {"unit": "shared", "basis": "rational"},
    {"unit": ["dense", "shared", "bottleneck"], "basis": "uneven_bspline"},
    *({"architecture": "vit", "ffn": kind, "layers": 2} for kind in FFN_KINDS),
    {"architecture": "vit", "ffn": "shared", "basis": "rational"},
]
CLASSES = ["cat", "dog", "emu"]


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_classifier_trains_every_parameter_and_reloads(settings, tmp_path):
    model = perturb_parameters(ClassifierSettings(**settings).build_model(12, 3, CLASSES))
    x = torch.randn(4, 3, 12, 12)
    labels = torch.tensor([0, 1, 2, 0])
    output = model(pixel_values=x, labels=labels)
    torch.testing.assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits, labels))
    output.loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    model.eval().save_pretrained(tmp_path)
    for load in (kanzoo.from_pretrained, AutoModelForImageClassification.from_pretrained):
        reloaded = load(tmp_path)
        assert type(reloaded) is type(model) and reloaded.config.id2label == dict(enumerate(CLASSES))
        torch.testing.assert_close(reloaded(x).logits, model(x).logits)
        torch.testing.assert_close(reloaded(x[:1]).logits, model(x).logits[:1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"unit": unit, "architecture": "resnet", "widths": [32, 64]} for unit in UNIT_KINDS]
    + [{}, {"architecture": "flat", "widths": [32]}, {"architecture": "vit", "ffn": ["dense", "gated"]}],
    ids=str,
)
def test_mlp_baseline_has_no_kan_layers_and_matches_parameter_count(settings):
    with torch.device("meta"):
        model = ClassifierSettings(**settings).build_model(28, 1, CLASSES)
        baseline = ClassifierSettings(**settings, twin=True).build_model(28, 1, CLASSES)
    assert baseline.num_parameters() == pytest.approx(model.num_parameters(), rel=0.02)
    assert not any(isinstance(module, kanzoo.layers.base.KANModule) for module in baseline.modules())


def test_gelu_baseline_matches_vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    model = perturb_parameters(
        kanzoo.KANViTForImageClassification(kanzoo.KANViTConfig(**sizes, ffn="gelu", ffn_width=24))
    )
    reference = ViTForImageClassification(ViTConfig(**sizes, intermediate_size=24))
    reference.load_state_dict(
        {
            name.replace(".up.", ".fc1.").replace(".down.", ".fc2."): tensor
            for name, tensor in model.state_dict().items()
        }
    )
    x = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(model(x).logits, reference(x).logits)


@pytest.mark.parametrize(
    ("config", "image_size", "channel_count", "limit"),
    [
        ("mnist", 28, 1, 350e3),
        ("fashion-mnist", 28, 1, 35e3),
        ("cifar10", 32, 3, 2.5e6),
        ("cifar10-dense", 32, 3, 2.5e6),
    ],
)
def test_bundled_config_stays_within_parameter_limit(config, image_size, channel_count, limit):
    job, *_ = read_settings("vision", ["--config", config])
    with torch.device("meta"):
        assert (
            0.85 * limit
            < job.model.build_model(image_size, channel_count, list("0123456789")).num_parameters()
            <= limit
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architecture": "resnet18"}, "Did you mean 'resnet'"),
        ({"unit": "dens"}, "Did you mean 'dense'"),
        ({"unit": ["dense", "plain"]}, "2 entries for 3 stages"),
        ({"widths": [8, 0]}, "Each width must be"),
        ({"depths": 2}, "small architecture has no depths"),
        ({"ffn": "gated"}, "model.ffn does not apply to small"),
        ({"architecture": "vit", "unit": "shared"}, "model.unit does not apply to vit"),
        ({"architecture": "vit", "patch": 5}, "patch size 5 must divide the image size 12"),
        ({"architecture": "flat", "unit": "bottleneck"}, "Unknown unit for the flat architecture"),
        ({"basis": "rational"}, "'rational' does not work here"),
    ],
)
def test_classifier_rejects_invalid_settings(settings, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        ClassifierSettings(**settings).build_model(12, 3, CLASSES)
