"""KAN layers with `torch.fx`, pickle, nested tensors and `nn.Transformer`."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from helpers import perturb_parameters
from torch import nn

import kanzoo


class TransposedActivation(kanzoo.KANActivation):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


LAYERS = {
    "linear": (lambda: kanzoo.KANLinear(4, 3, basis="uneven_bspline"), (5, 4)),
    "bivariate": (lambda: kanzoo.KANBivariate(4, 3), (5, 4)),
    "conv": (lambda: kanzoo.KANConv1d(4, 3, 2), (5, 4, 6)),
    "activation": (lambda: kanzoo.KANActivation(4, groups=2), (5, 4)),
    "subclass": (lambda: TransposedActivation(4, basis="rational"), (5, 4, 6)),
    "wavelet": (lambda: kanzoo.WavKANLinear(4, 3), (5, 4)),
    "cell": (lambda: kanzoo.KANGRUCell(4, 3), (5, 4)),
    "recurrent": (lambda: kanzoo.KANLSTM(4, 3), (5, 2, 4)),
    "stack": (lambda: kanzoo.KAN([4, (2, 1), 3]), (5, 4)),
}


@pytest.mark.parametrize(
    ("name", "is_root"), [*((name, False) for name in LAYERS), *((name, True) for name in LAYERS if name != "subclass")]
)
def test_symbolic_trace_matches_layer(name, is_root):
    create_layer, shape = LAYERS[name]
    model = perturb_parameters(create_layer() if is_root else nn.Sequential(nn.Tanh(), create_layer()))
    traced, x = torch.fx.symbolic_trace(model), torch.randn(shape)
    torch.testing.assert_close(traced(x), model(x))
    # A copy must use its own parameters.
    copied = copy.deepcopy(traced) if is_root else pickle.loads(pickle.dumps(traced))
    torch.testing.assert_close(copied.double()(x.double()), copy.deepcopy(model).double()(x.double()))
    assert len(list(traced.parameters())) == len(list(model.parameters()))


@pytest.mark.slow
def test_pickled_layer_runs_in_new_process(tmp_path):
    layer, x = kanzoo.KANLinear(3, 2, grid_size=11), torch.randn(4, 3)
    (tmp_path / "layer.pkl").write_bytes(pickle.dumps((layer, x, layer(x).detach())))
    code = "import pickle, torch; layer, x, y = pickle.load(open('layer.pkl', 'rb')); assert torch.equal(layer(x), y)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("name", "create_child"),
    [
        ("linear1", lambda: kanzoo.KANLinear(8, 16)),
        ("linear2", lambda: kanzoo.WavKANLinear(16, 8)),
        ("activation", lambda: perturb_parameters(kanzoo.KANActivation(16))),
    ],
)
def test_transformer_encoder_calls_replaced_child_in_evaluation_mode(name, create_child):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), 2)
    for layer in encoder.layers:
        setattr(layer, name, create_child())
    x, is_padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = [encoder(x), encoder(x, src_key_padding_mask=is_padding)[~is_padding]]
    encoder = copy.deepcopy(encoder).eval()
    with torch.no_grad():
        torch.testing.assert_close([encoder(x), encoder(x, src_key_padding_mask=is_padding)[~is_padding]], expected)


def test_nested_tensor_keeps_jagged_structure():
    layer, components = kanzoo.KANLinear(4, 4), [torch.randn(2, 4), torch.randn(5, 4)]
    x = torch.nested.nested_tensor(components, layout=torch.jagged)
    torch.testing.assert_close((x + layer(x)).unbind(), [rows + layer(rows) for rows in components])
