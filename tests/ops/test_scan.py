"""Tests `kanzoo.ops.recurrence.scan` on every backend, against the cell's step loop in float64."""

import copy
from unittest import mock

import pytest
import torch
from helpers import DEVICES, HALF_DTYPES, compute_relative_error, needs_triton, perturb_parameters
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import kanzoo
from kanzoo.layers import cells

DEVICE = DEVICES[-1]
GATED_LAYER_CLASSES = [kanzoo.KANRNN, kanzoo.KANGRU, kanzoo.KANLSTM]

pytestmark = pytest.mark.gpu


def compute_outputs_and_gradients(layer, x, initial_state, lengths=None):
    x, *initial_state = [tensor.to(next(layer.parameters())).requires_grad_() for tensor in (x, *initial_state)]
    layer_input = x if lengths is None else pack_padded_sequence(x, lengths, enforce_sorted=False)
    output, final_state = layer(layer_input, cells.to_public_state(tuple(initial_state)))
    outputs = [output if lengths is None else output.data]
    outputs += [final_state] if torch.is_tensor(final_state) else final_state
    grads = [torch.arange(y.numel(), device=y.device).sin().view_as(y).to(y) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [x, *initial_state, *layer.parameters()], grads)]


def check_against_step_loop(
    layer, step_count, batch_size, dtype=torch.float64, tolerance=1e-11, lengths=None, expect_scan=True
):
    """Assert that `layer` calls `scan` if and only if `expect_scan`, and that it matches the step loop in float64."""
    layer = perturb_parameters(layer, 0.05).to(DEVICE, dtype)
    x = torch.randn(step_count, batch_size, layer.input_size).to(dtype)
    initial_state = [torch.randn(len(layer.cells), batch_size, size).to(dtype) for size in layer.cells[0].state_sizes]
    with mock.patch.object(cells, "scan", wraps=cells.scan) as scan:
        actual = compute_outputs_and_gradients(layer, x, initial_state, lengths)
    assert scan.called == expect_scan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells, "_MIN_SCAN_STEPS", step_count + 1)
        patch.setattr("kanzoo.ops.backend._backend", "eager")
        expected = compute_outputs_and_gradients(copy.deepcopy(layer).double(), x, initial_state, lengths)
    errors = [compute_relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert max(errors) < tolerance, errors


@pytest.mark.parametrize("layer_class", GATED_LAYER_CLASSES)
@pytest.mark.parametrize("basis", kanzoo.list_bases())
def test_scan_matches_the_step_loop_for_every_basis(layer_class, basis, monkeypatch):
    monkeypatch.setattr("kanzoo.ops.operation.CPU_SLICE_NUMEL", 500)
    check_against_step_loop(layer_class(3, 4, basis=basis), 19, 2)


@pytest.mark.parametrize("layer_class", GATED_LAYER_CLASSES)
@pytest.mark.parametrize(
    "options",
    [{"kan": "input"}, {"bias": False, "base": None}, {"degree": 0, "base": "relu"}, {"bidirectional": True}],
    ids=str,
)
def test_scan_supports_packed_sequences_and_layer_options(layer_class, options):
    if options.get("kan") == "input":
        # On a CPU, only this backend passes an `nn.Linear` recurrent projection to `scan`.
        kanzoo.set_backend("triton")
    check_against_step_loop(layer_class(3, 4, 2, **options), 12, 4, lengths=[4, 12, 1, 9])


@pytest.mark.parametrize("layer_class", GATED_LAYER_CLASSES)
def test_scan_runs_on_the_reference(layer_class):
    kanzoo.set_backend("eager")
    check_against_step_loop(layer_class(3, 4, grid_size=9), 7, 2)


def test_linear_recurrent_projection_uses_scan_by_default_only_on_cuda():
    check_against_step_loop(kanzoo.KANGRU(3, 4, kan="input"), 4, 2, expect_scan=DEVICE == "cuda")


def test_scan_is_one_autograd_node_and_its_output_allows_in_place_changes():
    layer, x = kanzoo.KANGRU(3, 4), torch.randn(50, 2, 3, requires_grad=True)
    y = layer(x)[0]
    visited_nodes = []
    pending_nodes = [y.grad_fn]
    while pending_nodes:
        visited_nodes.append(pending_nodes.pop())
        pending_nodes += [node for node, _ in visited_nodes[-1].next_functions if node is not None]
    assert len(visited_nodes) < 200
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), x) for output in (y.mul_(2), 2 * layer(x)[0])))


def test_scan_supports_checkpointing_autocast_an_empty_batch_and_frozen_weights():
    layer, x = kanzoo.KANLSTM(3, 4, device=DEVICE), torch.randn(9, 2, 3, device=DEVICE, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x)[0].sum(), x)
    recomputed = checkpoint(layer, x, use_reentrant=False)[0]
    torch.testing.assert_close(torch.autograd.grad(recomputed.sum(), x)[0], expected)
    with torch.autocast(DEVICE, torch.bfloat16):
        y = layer(x)[0]
    assert 1e-4 < compute_relative_error(torch.autograd.grad(y.sum(), x)[0], expected) < 0.03
    assert torch.autograd.grad(layer(x[:, :0])[0].sum(), x)[0].abs().sum() == 0
    torch.testing.assert_close(torch.autograd.grad(layer.requires_grad_(False)(x)[0].sum(), x)[0], expected)


@pytest.fixture
def kernel_calls(used_kernels, monkeypatch):
    """Select Triton's kernels, and return a list with an entry for each call of the forward sequence kernel."""
    from kanzoo.ops.cuda.recurrence import RecurrenceKernels

    kanzoo.set_backend("triton")
    calls, forward = [], RecurrenceKernels.forward
    monkeypatch.setattr(RecurrenceKernels, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    return calls


@needs_triton
@pytest.mark.parametrize(
    ("layer_class", "options", "hidden_size", "batch_size"),
    [
        (kanzoo.KANGRU, {}, 45, 17),
        (kanzoo.KANLSTM, {"basis": "chebyshev", "bias": False}, 5, 3),
        (kanzoo.KANLSTM, {"kan": "input"}, 33, 1),
        (kanzoo.KANRNN, {"basis": "rbf"}, 1, 2),
        (kanzoo.KANRNN, {"nonlinearity": "relu", "basis": "fourier"}, 3, 2),
    ],
)
def test_sequence_kernels_match_the_step_loop(kernel_calls, layer_class, options, hidden_size, batch_size):
    check_against_step_loop(layer_class(2, hidden_size, **options), 3, batch_size, torch.float32, 2e-5)
    assert len(kernel_calls) == 1


@needs_triton
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_sequence_kernels_support_16_bit_dtypes(kernel_calls, dtype):
    check_against_step_loop(kanzoo.KANGRU(2, 6), 4, 3, dtype, 10 * torch.finfo(dtype).eps)
    assert len(kernel_calls) == 1


@needs_triton
def test_scan_uses_its_loop_where_the_sequence_kernels_do_not_apply(kernel_calls, monkeypatch):
    check_against_step_loop(kanzoo.KANGRU(2, 3, basis="uneven_bspline"), 3, 2, torch.float32, 2e-5)
    check_against_step_loop(kanzoo.KANLSTM(2, 3, kan="input"), 3, 2)
    monkeypatch.setattr("kanzoo.ops.cuda.recurrence.MAX_WEIGHT_NUMEL", 10)
    check_against_step_loop(kanzoo.KANGRU(2, 3, kan="recurrent"), 3, 2, torch.float32, 2e-5)
    assert not kernel_calls
