"""Tests the recurrent layers and their cells."""

import copy
import inspect
import pickle

import pytest
import torch
from helpers import compute_relative_error, measure_saved_tensors, perturb_parameters
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import kanzoo

LAYER_PAIRS = [(kanzoo.KANRNN, nn.RNN), (kanzoo.KANGRU, nn.GRU), (kanzoo.KANLSTM, nn.LSTM)]
LAYER_CLASSES = [kanzoo.KANRNN, kanzoo.KANGRU, kanzoo.KANLSTM, kanzoo.TKAN]


@torch.no_grad()
def copy_torch_weights(cell, torch_module, suffix=""):
    """Make `cell` equal to a torch cell. With `base="identity"`, the first basis feature is the input itself."""
    for projection, name in ((cell.input_projection, "ih"), (cell.recurrent_projection, "hh")):
        weight = getattr(torch_module, f"weight_{name}{suffix}")
        projection.weight.zero_()[:, : weight.shape[1]] = weight
        if torch_module.bias:
            projection.bias.copy_(getattr(torch_module, f"bias_{name}{suffix}"))
    if getattr(torch_module, "proj_size", 0):
        cell.output_projection.weight.copy_(getattr(torch_module, f"weight_hr{suffix}"))


def create_random_state(state):
    return torch.randn_like(state) if torch.is_tensor(state) else tuple(map(torch.randn_like, state))


@pytest.mark.parametrize(("kan_class", "torch_class"), LAYER_PAIRS)
@given(data=st.data(), num_layers=st.integers(1, 3), layout=st.sampled_from(["batched", "unbatched", "packed"]))
def test_layer_with_linear_weights_matches_torch(kan_class, torch_class, data, num_layers, layout):
    options = {name: data.draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")}
    specific_options = {
        nn.RNN: {"nonlinearity": st.sampled_from(["tanh", "relu"])},
        nn.LSTM: {"proj_size": st.integers(0, 2)},
    }
    options |= {name: data.draw(strategy) for name, strategy in specific_options.get(torch_class, {}).items()}
    kan = data.draw(st.sampled_from(["both", "input", "recurrent"]))
    kan_module = kan_class(3, 4, num_layers, **options, kan=kan, base="identity").double()
    torch_module = torch_class(3, 4, num_layers, **options).double()
    directions = ["", "_reverse"] if torch_module.bidirectional else [""]
    suffixes = [f"_l{index}{direction}" for index in range(num_layers) for direction in directions]
    for cell, suffix in zip(kan_module.cells, suffixes, strict=True):
        copy_torch_weights(cell, torch_module, suffix)
    x = torch.randn((5, 3) if layout == "unbatched" else (5, 4, 3), dtype=torch.float64, requires_grad=True)
    layer_input = pack_padded_sequence(x, [2, 5, 1, 2], enforce_sorted=False) if layout == "packed" else x
    initial_state = data.draw(st.sampled_from([None, create_random_state(torch_module(layer_input)[1])]))
    results = [layer(layer_input, initial_state) for layer in (kan_module, torch_module)]
    torch.testing.assert_close(*results)
    outputs = [output.data if layout == "packed" else output for output, _ in results]
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x, retain_graph=True) for y in outputs))


@pytest.mark.parametrize(
    ("kan_class", "torch_class"),
    [(kanzoo.KANRNNCell, nn.RNNCell), (kanzoo.KANGRUCell, nn.GRUCell), (kanzoo.KANLSTMCell, nn.LSTMCell)],
)
@pytest.mark.parametrize("batch_shape", [(), (1,), (5,)])
def test_cell_with_linear_weights_matches_torch(kan_class, torch_class, batch_shape):
    kan_module, torch_module = kan_class(3, 4, base="identity"), torch_class(3, 4)
    x = torch.randn(*batch_shape, 3)
    copy_torch_weights(kan_module, torch_module)
    for state in (None, create_random_state(torch_module(x))):
        torch.testing.assert_close(kan_module(x, state), torch_module(x, state))


@pytest.mark.parametrize("layer_class", LAYER_CLASSES)
@pytest.mark.parametrize("basis", kanzoo.list_bases())
def test_cell_steps_match_the_layer_on_a_sequence(layer_class, basis):
    layer = perturb_parameters(layer_class(3, 4, basis=basis)).double()
    x = torch.randn(6, 2, 3, dtype=torch.float64)
    sequence_output = layer(x)[0]
    state = None
    step_outputs = []
    for step in x:
        state = layer.cells[0](step, state)
        step_outputs.append(state if torch.is_tensor(state) else state[0])
    torch.testing.assert_close(torch.stack(step_outputs), sequence_output)
    torch.testing.assert_close(layer(x[4:], layer(x[:4])[1])[0], sequence_output[4:])
    sequence_output.square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in layer.parameters())


def test_tkan_cell_follows_the_papers_equations():
    cell = perturb_parameters(kanzoo.TKANCell(3, 4, sub_layers=2, sub_size=5))
    x, h, c, memory = (torch.randn(7, size) for size in (3, 4, 4, 10))
    gates = torch.sigmoid(cell.input_projection(x) + cell.recurrent_projection(h))
    input_gate, forget_gate, candidate = gates.chunk(3, 1)
    outputs = []
    for index, columns in enumerate((slice(0, 5), slice(5, 10))):
        outputs.append(
            cell.sub_kans[index](x @ cell.sub_input.weight[columns].T + cell.sub_recurrent[index](memory[:, columns]))
        )
    sub_outputs = torch.cat(outputs, 1)
    new_c = forget_gate * c + input_gate * candidate
    new_memory = cell.sub_memory.keep * memory + cell.sub_memory.write * sub_outputs
    torch.testing.assert_close(
        cell(x, (h, c, memory)), (cell.output_gate(sub_outputs).sigmoid() * new_c.tanh(), new_c, new_memory)
    )


@pytest.mark.parametrize("layer_class", LAYER_CLASSES)
@pytest.mark.parametrize("basis", ["bspline", "chebyshev"])
def test_layer_gradients_stay_bounded_over_a_thousand_steps(layer_class, basis):
    layer, x = layer_class(4, 32, basis=basis), torch.randn(1000, 2, 4, requires_grad=True)
    layer(x)[0][-1].sum().backward()
    assert all(tensor.grad.abs().max() < 1e3 for tensor in (x, *layer.parameters()))


@pytest.mark.parametrize("layer_class", LAYER_CLASSES)
def test_layer_memory_is_linear_in_length_and_autocast_casts_the_weights_once(layer_class):
    layer = layer_class(4, 32)

    def measure_saved_bytes(length):
        return measure_saved_tensors(torch.autocast("cpu", torch.bfloat16)(layer.forward), torch.randn(length, 1, 4))

    bytes_per_step = (measure_saved_bytes(20) - measure_saved_bytes(10)) / 10
    assert bytes_per_step == (measure_saved_bytes(30) - measure_saved_bytes(20)) / 10 and bytes_per_step < 16 * 32 * 4


def test_dropout_applies_only_between_layers_in_training():
    x = torch.randn(5, 2, 3)
    single_layer, stacked = (kanzoo.KANGRU(3, 8, num_layers, dropout=0.5) for num_layers in (1, 2))
    assert torch.equal(single_layer(x)[0], single_layer(x)[0]) and not torch.equal(stacked(x)[0], stacked(x)[0])
    assert torch.equal(stacked.eval()(x)[0], stacked(x)[0])


@pytest.mark.slow
@pytest.mark.parametrize("layer_class", LAYER_CLASSES)
def test_layer_supports_copying_export_compile_and_vmap(layer_class):
    layer = perturb_parameters(layer_class(2, 3)).double()
    x = torch.randn(3, 2, 2, dtype=torch.float64, requires_grad=True)
    y = layer(x)[0]
    for layer_copy in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        torch.export.export(layer, (x,)).module(),
    ):
        assert compute_relative_error(layer_copy(x)[0], y) < 1e-12
    torch.compiler.reset()
    assert compute_relative_error(torch.compile(layer, fullgraph=True, backend="eager")(x)[0], y) < 1e-12
    assert compute_relative_error(torch.vmap(lambda sequence: layer(sequence)[0], 1, 1)(x), y) < 1e-12
    assert torch.autograd.gradgradcheck(lambda x: layer(x)[0], x, fast_mode=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kanzoo.KANGRU(3, 4)(torch.ones(5, 2, 6)), r"last of 3 features.*\(5, 2, 6\)"),
        (lambda: kanzoo.KANGRU(3, 4)(torch.ones(0, 2, 3)), "length must be"),
        (lambda: kanzoo.KANLSTM(3, 4)(torch.ones(5, 2, 3), torch.ones(1, 2, 4)), r"\[\(1, 2, 4\), \(1, 2, 4\)\]"),
        (lambda: kanzoo.KANGRUCell(3, 4)(torch.ones(2, 3), torch.ones(1, 4)), r"must have the shapes \[\(2, 4\)\]"),
        (lambda: kanzoo.KANGRU(3, 4, kan="inputs"), "Did you mean 'input'"),
        (lambda: kanzoo.KANGRU(3, 4, gridsize=3), "Did you mean 'grid_size'"),
    ],
)
def test_layer_rejects_invalid_arguments(call, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        call()


@pytest.mark.parametrize(
    "module_class", [*LAYER_CLASSES, kanzoo.KANRNNCell, kanzoo.KANGRUCell, kanzoo.KANLSTMCell, kanzoo.TKANCell]
)
def test_constructor_declares_and_applies_basis_device_and_dtype(module_class):
    assert {"basis", "device", "dtype"} <= inspect.signature(module_class).parameters.keys()
    options = {"proj_size": 2} if "LSTM" in module_class.__name__ else {}
    module = module_class(3, 4, basis="chebyshev", device="meta", dtype=torch.float64, **options)
    assert all(parameter.is_meta and parameter.dtype == torch.float64 for parameter in module.parameters())
    assert "chebyshev" in repr(module)
