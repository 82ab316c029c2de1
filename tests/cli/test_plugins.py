"""Plugins add bases and feed-forward kinds, and only the user selects them."""

import json
import sys

import pytest
import torch
from helpers import build_train_command, capture_error, capture_output, perturb_parameters
from torch import nn

import kanzoo
from kanzoo import plugins
from kanzoo.bases import registry
from kanzoo.cli.main import main
from kanzoo.layers import feedforward

BASIS_SOURCE = '''
import kanzoo

@kanzoo.register_basis("tanh_steps")
class TanhSteps(kanzoo.Basis):
    """Two steps."""
    size = 2

    def functions(self, x):
        return [(x - 1).tanh(), (x + 1).tanh()]
'''
BLOCK_SOURCE = '''
import torch, kanzoo
from torch import nn

@kanzoo.register_feed_forward("scaled")
class ScaledBlock(nn.Module):
    """A scaled block."""

    def __init__(self, factory, hidden_size):
        super().__init__()
        self.up = nn.Linear(factory.model_size, hidden_size)
        self.activation = factory.build_kan_activation(hidden_size)
        self.down = nn.Linear(hidden_size, factory.model_size)
        self.gain = nn.Parameter(torch.ones(factory.model_size))
        self.register_buffer("scale", torch.linspace(1, 2, hidden_size), persistent=False)
        self.offset = torch.linspace(-1, 1, hidden_size)

    def forward(self, x):
        return self.gain * self.down(self.activation(self.up(x) * self.scale + self.offset))
'''
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def plugin_directory(tmp_path, monkeypatch, private_registry):
    monkeypatch.setattr(feedforward, "_REGISTRY", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_basis.py").write_text(BASIS_SOURCE)
    (tmp_path / "my_block.py").write_text(BLOCK_SOURCE)
    yield
    unload_plugins()


def unload_plugins():
    registry._REGISTRY.pop("tanh_steps", None)
    feedforward._REGISTRY.clear()
    for name in ("my_basis", "my_block"):
        sys.modules.pop(name, None)


def test_commands_use_plugins_and_report_missing_ones(story_file, tmp_path, capsys):
    run = tmp_path / "run"
    flags = ["--plugin", "my_basis.py", "--plugin=my_block"]
    main([*build_train_command(story_file, run, model__basis="tanh_steps", model__ffn="[scaled,gelu]"), *flags])
    assert "my_block" not in (run / "config.yaml").read_text()
    for command in (["generate", run, "--max_new_tokens=2"], ["train", "gpt", "--resume", run]):
        unload_plugins()
        assert "basis 'tanh_steps', whose plugin is not loaded: pass --plugin" in capture_error(command)
        assert "kind 'scaled', whose plugin is not loaded" in capture_error([*command, *flags[:2]])
        assert capture_output(capsys, *flags, *command)


def test_list_describes_plugins_that_are_given_twice(capsys):
    output = capture_output(capsys, "list", "--plugin", "my_block.py", "--plugin", "my_block", "--plugin", "my_basis")
    assert "A scaled block." in output and "Two steps." in output


def test_plugin_file_does_not_replace_a_module_of_the_same_name(tmp_path, capsys):
    (tmp_path / "json.py").write_text(BLOCK_SOURCE)
    assert "scaled" in capture_output(capsys, "list", "ffn", "--plugin", "json.py", "--plugin", "json.py")
    assert sys.modules["json"] is json


@pytest.mark.parametrize("command", [["train", "gpt"], ["generate"], ["list"]], ids=str)
def test_help_lists_plugin_option(command, capsys):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    assert "--plugin FILE_OR_MODULE" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--plugin"], "needs a value"),
        (["--plugin", "absent.py"], "neither an existing .py file"),
        (["--plugin", "absent.module"], "no module 'absent.module'"),
        (["--plugin", "broken.py"], "No module named 'absent_dependency' (DIRECTORY/broken.py, line 2)"),
        (["--plug", "my_block.py"], "Did you mean 'plugin'"),
        (["--config", "config.yaml"], "cannot set `plugin`"),
    ],
)
def test_invalid_plugin_option_names_the_cause(arguments, message, tmp_path):
    (tmp_path / "broken.py").write_text("\nimport absent_dependency\n")
    (tmp_path / "config.yaml").write_text("plugin: my_block.py\n")
    assert message.replace("DIRECTORY", str(tmp_path)) in capture_error(["train", "gpt", *arguments])
    assert "my_block" not in sys.modules


def test_entry_points_load_despite_a_broken_one(tmp_path, monkeypatch, caplog):
    metadata = tmp_path / "mine-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[kanzoo.plugins]\na = absent_module\nb = my_basis\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugins.load_installed_plugins()
    assert "tanh_steps" in kanzoo.list_bases()
    assert "absent_module failed to load" in caplog.text


def test_saved_model_does_not_import_the_module_that_it_names(tmp_path, monkeypatch):
    kanzoo.KAN([2, 1]).save_pretrained("model")
    config_path = tmp_path / "model" / "config.json"
    config_path.write_text(config_path.read_text().replace('"bspline"', '"my_basis"'))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(kanzoo.KanzooError, match="basis 'my_basis', whose plugin is not loaded"):
        kanzoo.from_pretrained(tmp_path / "model")
    assert "my_basis" not in sys.modules


def test_registered_block_reloads_with_its_constant_tensors(tmp_path):
    plugins.load_plugin("my_block")
    gpt = kanzoo.KANGPTForCausalLM(kanzoo.KANGPTConfig(vocab_size=20, ffn="scaled", **SIZES))
    vit = kanzoo.KANViTForImageClassification(kanzoo.KANViTConfig(image_size=8, patch_size=4, ffn="scaled", **SIZES))
    for model, x in ((gpt, torch.arange(5)[None]), (vit, torch.randn(1, 3, 8, 8))):
        perturb_parameters(model).eval().save_pretrained(tmp_path / "model")
        torch.testing.assert_close(kanzoo.from_pretrained(tmp_path / "model")(x).logits, model(x).logits)


def test_registered_block_with_quadratic_size_matches_the_budget():
    @kanzoo.register_feed_forward("deep")
    def build_block(factory, hidden_size):
        sizes = [factory.model_size, hidden_size, hidden_size, factory.model_size]
        return nn.Sequential(*(nn.Linear(*sizes[index : index + 2], bias=False) for index in range(3)))

    # 2 * 32 * 64 + 64**2 == 8 * 32**2
    assert kanzoo.KANGPTConfig(ffn="deep", **SIZES).ffn_width == {"deep": 64}


@pytest.mark.parametrize(
    ("name", "builder", "message"),
    [
        ("gated", nn.Identity, "already registered"),
        ("a:b", nn.Identity, "takes a name"),
        ("mine", nn.Linear, r"called with \(factory, hidden_size="),
        ("mine", lambda factory, size: None, "must build an nn.Module"),
        ("mine", lambda factory, size: nn.Linear(32, 1), "must return its input's shape"),
        ("mine", lambda factory, size: kanzoo.KANLinear(32, 32, grid_size=9), "differ from the model's"),
    ],
)
def test_invalid_block_names_the_cause(name, builder, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        kanzoo.register_feed_forward(name)(builder)
        config = kanzoo.KANGPTConfig(vocab_size=20, ffn=name, ffn_width=8, **SIZES)
        kanzoo.KANGPTForCausalLM(config)(torch.arange(5)[None])
