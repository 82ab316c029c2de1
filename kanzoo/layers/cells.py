"""Recurrent cells whose projections are KAN layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from kanzoo._compat import has_hooks
from kanzoo.bases import create_basis
from kanzoo.errors import KanzooError, check_choice, check_int
from kanzoo.layers.base import KANModule, validate_sizes
from kanzoo.layers.linear import KANLinear
from kanzoo.layers.torch_interop import record_forward
from kanzoo.ops.backend import get_backend, needs_reference_graph
from kanzoo.ops.precision import to_autocast_dtype
from kanzoo.ops.recurrence import IDENTITY_KEY, scan
from kanzoo.ops.updates import UPDATES, State

# Maps one step of projected input, `(batch, features)`, and the state to the next state.
StepFunction = Callable[[Tensor, State], State]
# Maps projected input, `(steps, batch, features)`, and the initial state to all outputs and the final state.
SequenceFunction = Callable[[Tensor, State], tuple[Tensor, State]]
# A state as torch.nn passes it: a tensor, or a tuple if there are several tensors.
PublicState = Tensor | State

KAN_PROJECTION_CHOICES = ("both", "input", "recurrent")
# A shorter sequence runs step by step through autograd.
_MIN_SCAN_STEPS = 3


class _RecurrentKANLinear(KANLinear):
    """A `KANLinear` initialized at half scale, so that the state decays and gradients do not grow along a sequence."""

    def create_initial_weights(self) -> tuple[Tensor, Tensor]:
        weight, bias = super().create_initial_weights()
        return weight / 2, bias / 2


def _bind_parameters(layer: nn.Module) -> Callable[[Tensor], Tensor]:
    """Return `layer` as a function that casts its weights only once. A layer with hooks must be called normally."""
    return layer.bind_parameters() if isinstance(layer, KANLinear) and not has_hooks(layer) else layer


def _run_steps(run_step: StepFunction, projected: Tensor, state: State) -> tuple[Tensor, State]:
    # Indexing `projected` at each step, in place of one `unbind`, would make backward quadratic in the length.
    outputs = []
    for step_input in projected.unbind():
        state = run_step(step_input, state)
        outputs.append(state[0])
    return torch.stack(outputs), state


def to_public_state(state: State) -> PublicState:
    """Return the only tensor of `state`, or the tuple if it has several."""
    return state[0] if len(state) == 1 else state


class Cell(nn.Module, ABC):
    """The base class of recurrent cells. It separates the input projection from the sequential computation.

    Attributes:
        input_size: The number of input features.
        state_sizes: The number of features of each state tensor. The first state tensor is also the output.
    """

    input_size: int
    state_sizes: tuple[int, ...]

    @abstractmethod
    def project_input(self, x: Tensor) -> Tensor:
        """Compute the terms that depend only on the input. `x` is `(rows, input_size)` and may hold all steps."""

    @abstractmethod
    def create_step_function(self) -> StepFunction:
        """Return the function that advances the state by one step of projected input."""

    def create_sequence_function(self) -> SequenceFunction:
        """Return the function that runs all steps of a projected sequence."""
        return partial(_run_steps, self.create_step_function())

    def forward(self, input: Tensor, hx: Tensor | Sequence[Tensor] | None = None) -> PublicState:
        """Advance the state by one step.

        Args:
            input: Shape `(batch, input_size)`, or `(input_size,)` without a batch.
            hx: The previous state, with the structure and shapes of the result. The default is zeros.

        Returns:
            The next state: `h` for an RNN or GRU cell, `(h, c)` for an LSTM cell, and `(h, c, memories)` for a TKAN
            cell. Each tensor is `(batch, size)`, or `(size,)` without a batch. The class gives the sizes.
        """
        if isinstance(input, Proxy):
            return record_forward(Cell, self, input, hx)
        if input.ndim not in (1, 2) or input.shape[-1] != self.input_size:
            raise KanzooError(
                f"{type(self).__name__} takes (batch, {self.input_size}) or ({self.input_size},), "
                f"but got shape {tuple(input.shape)}."
            )
        batch_shape = input.shape[:-1]
        state = tuple(tensor.reshape(-1, tensor.shape[-1]) for tensor in self.prepare_state(hx, batch_shape, input))
        state = self.create_step_function()(self.project_input(input.reshape(-1, self.input_size)), state)
        return to_public_state(tuple(tensor.view(*batch_shape, tensor.shape[-1]) for tensor in state))

    def prepare_state(
        self, hx: Tensor | Sequence[Tensor] | None, leading_shape: tuple[int, ...], input: Tensor
    ) -> State:
        """Check that each tensor of `hx` has the shape `(*leading_shape, size)`, and return them as a tuple.

        If `hx` is `None`, return zeros with the device and dtype of `input`.
        """
        expected_shapes = [(*leading_shape, size) for size in self.state_sizes]
        if hx is None:
            return tuple(input.new_zeros(shape) for shape in expected_shapes)
        state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
        shapes = [tuple(tensor.shape) for tensor in state]
        if shapes != expected_shapes:
            raise KanzooError(f"The state hx must have the shapes {expected_shapes}, not {shapes}.")
        return state


class _GatedCell(Cell):
    """A cell with an input projection, a recurrent projection and an element-wise update, with torch.nn's gate order.

    `proj_size` is the size of the hidden state that the recurrent projection reads, or 0 for `hidden_size`. `bounded`
    is whether that state lies in (-1, 1). The other arguments are those of the public cells.

    Attributes:
        update: The key of the update function in `UPDATES`.
    """

    update: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        proj_size: int = 0,
        /,
        *,
        kan: str,
        basis: str,
        bounded: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size = validate_sizes(input_size=input_size, hidden_size=hidden_size)
        check_choice("kan", kan, KAN_PROJECTION_CHOICES)
        output_size = proj_size or self.hidden_size
        self.state_sizes = (output_size,)
        gate_size = UPDATES[self.update].gate_count * hidden_size
        linear_kwargs: dict[str, Any] = {"out_features": gate_size, "bias": bias, "device": device, "dtype": dtype}

        self.input_projection: nn.Module
        if kan == "recurrent":
            self.input_projection = nn.Linear(input_size, **linear_kwargs)
        else:
            self.input_projection = KANLinear(input_size, **linear_kwargs, basis=basis, **options)

        # On a grid wider than the state's range, some basis functions would never be used.
        if bounded and "grid_range" in create_basis(basis, **options).get_options():
            options = options | {"grid_range": (-1.0, 1.0)}
        self.recurrent_projection: nn.Module
        if kan == "input":
            self.recurrent_projection = nn.Linear(output_size, **linear_kwargs)
        else:
            self.recurrent_projection = _RecurrentKANLinear(output_size, **linear_kwargs, basis=basis, **options)

    def project_input(self, x: Tensor) -> Tensor:
        return self.input_projection(x)

    def create_step_function(self) -> StepFunction:
        project_state = _bind_parameters(self.recurrent_projection)
        update = UPDATES[self.update]
        return lambda projected, state: update(projected, project_state(state[0]), state)

    def create_sequence_function(self) -> SequenceFunction:
        """Return a function that calls `scan` if it supports the recurrent projection, or else the step loop."""
        layer = self.recurrent_projection
        run_steps = super().create_sequence_function()
        if torch.compiler.is_compiling() or needs_reference_graph() or has_hooks(layer):
            return run_steps
        parameters: tuple[Tensor | None, ...]
        # For an `nn.Linear` on a CPU, the step loop under autograd is faster than `scan`.
        if type(layer) is nn.Linear and (layer.weight.is_cuda or get_backend() == "triton"):
            basis_key = IDENTITY_KEY
            bias = None if layer.bias is None else to_autocast_dtype(layer.bias)
            parameters = (to_autocast_dtype(layer.weight), bias, None)
        elif isinstance(layer, KANLinear) and not layer.uses_fp8:
            basis_key = layer.basis_key
            parameters = layer.get_operation_parameters()
        else:
            return run_steps

        def run_sequence(projected: Tensor, state: State) -> tuple[Tensor, State]:
            if len(projected) < _MIN_SCAN_STEPS:
                return run_steps(projected, state)
            states = scan(UPDATES[self.update], basis_key, projected, torch.cat(state, -1), *parameters)
            return states[1:, :, : self.hidden_size], states[-1].chunk(len(state), -1)

        return run_sequence


class KANRNNCell(_GatedCell):
    """One step of an Elman RNN with KAN projections, with the interface of `nn.RNNCell`.

    The state `h` is `(batch, hidden_size)`.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features in the hidden state.
        bias: Whether both projections have a bias.
        nonlinearity: `"tanh"` or `"relu"`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        kan: Which projections are KAN layers: `"both"`, `"input"` or `"recurrent"`. The remaining one is `nn.Linear`.
        basis: The basis of the KAN projections, from `kanzoo.list_bases()`.
        **options: Options of the basis, such as `grid_size`. With `"tanh"`, the recurrent projection's `grid_range` is
            always (-1, 1).
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        kan: str = "both",
        basis: str = "bspline",
        **options: Any,
    ) -> None:
        check_choice("nonlinearity", nonlinearity, ("tanh", "relu"))
        self.nonlinearity = self.update = nonlinearity
        bounded = nonlinearity == "tanh"
        super().__init__(input_size, hidden_size, bias, device, dtype, kan=kan, basis=basis, bounded=bounded, **options)


class KANGRUCell(_GatedCell):
    """One step of a GRU with KAN projections, with the interface of `nn.GRUCell`.

    The state `h` is `(batch, hidden_size)`.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features in the hidden state.
        bias: Whether both projections have a bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        kan: Which projections are KAN layers: `"both"`, `"input"` or `"recurrent"`. The remaining one is `nn.Linear`.
        basis: The basis of the KAN projections, from `kanzoo.list_bases()`.
        **options: Options of the basis, such as `grid_size`. The recurrent projection's `grid_range` is always (-1, 1).
    """

    update = "gru"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        kan: str = "both",
        basis: str = "bspline",
        **options: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype, kan=kan, basis=basis, **options)


class KANLSTMCell(_GatedCell):
    """One step of an LSTM with KAN projections, with the interface of `nn.LSTMCell`.

    The state is `(h, c)`. `h` is `(batch, proj_size or hidden_size)`, and `c` is `(batch, hidden_size)`.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features in the cell state.
        bias: Whether the input and recurrent projections have a bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        proj_size: If positive, a linear layer projects `h` to this size, as in `nn.LSTM`. Less than `hidden_size`.
        kan: Which projections are KAN layers: `"both"`, `"input"` or `"recurrent"`. The remaining one is `nn.Linear`.
        basis: The basis of the KAN projections, from `kanzoo.list_bases()`.
        **options: Options of the basis, such as `grid_size`. Without `proj_size`, the recurrent projection's
            `grid_range` is always (-1, 1).
    """

    update = "lstm"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        proj_size: int = 0,
        kan: str = "both",
        basis: str = "bspline",
        **options: Any,
    ) -> None:
        check_int("proj_size", proj_size, 0, max(0, hidden_size - 1))
        bounded = proj_size == 0
        super().__init__(
            input_size, hidden_size, bias, device, dtype, proj_size, kan=kan, basis=basis, bounded=bounded, **options
        )
        self.state_sizes += (self.hidden_size,)
        self.output_projection = (
            nn.Linear(hidden_size, proj_size, bias=False, device=device, dtype=dtype) if proj_size else None
        )

    def create_step_function(self) -> StepFunction:
        run_lstm_step = super().create_step_function()
        output_projection = self.output_projection
        if output_projection is None:
            return run_lstm_step

        def run_projected_step(projected: Tensor, state: State) -> State:
            hidden, cell_state = run_lstm_step(projected, state)
            return output_projection(hidden), cell_state

        return run_projected_step

    def create_sequence_function(self) -> SequenceFunction:
        # `scan` has no output projection.
        if self.output_projection is not None:
            return Cell.create_sequence_function(self)
        return super().create_sequence_function()


class _SubMemory(KANModule):
    """The element-wise update of the memories of TKAN's sub-layers: `keep * memory + write * output`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.keep = nn.Parameter(torch.full((size,), 0.5))
        self.write = nn.Parameter(torch.full((size,), 0.5))

    def create_initial_tensors(self) -> dict[str, Tensor]:
        return dict.fromkeys(("keep", "write"), torch.full_like(self.keep, 0.5))

    def forward(self, memory: Tensor, output: Tensor) -> Tensor:
        # The clamp prevents `memory` from growing exponentially.
        return torch.addcmul(self.keep.clamp(-1, 1) * memory, self.write, output)


class TKANCell(Cell):
    """One step of Genet and Inzirillo's temporal KAN (arXiv 2405.07344, equations 8 to 16).

    It is an LSTM cell whose output gate reads several KAN sub-layers, each with a separate memory. As in the paper, the
    candidate's activation is a sigmoid.

    The state is `(h, c, memories)`. `h` and `c` are `(batch, hidden_size)`, and `memories` is
    `(batch, sub_layers * sub_size)`.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features in the hidden state and in the cell state.
        bias: Whether the input projection, the sub-layers and the output gate have a bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        sub_layers: The number of KAN sub-layers.
        sub_size: The number of features of each sub-layer.
        basis: The basis of the sub-layers, from `kanzoo.list_bases()`.
        **options: Options of the basis, such as `grid_size`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        sub_layers: int = 2,
        sub_size: int = 16,
        basis: str = "bspline",
        **options: Any,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, sub_layers, self.sub_size = validate_sizes(
            input_size=input_size, hidden_size=hidden_size, sub_layers=sub_layers, sub_size=sub_size
        )
        memory_size = sub_layers * sub_size
        self.state_sizes = (self.hidden_size, self.hidden_size, memory_size)
        # These two give the input gate, the forget gate and the candidate.
        self.input_projection = nn.Linear(input_size, 3 * hidden_size, bias)
        self.recurrent_projection = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.sub_input = nn.Linear(input_size, memory_size, bias=False)
        self.sub_recurrent = nn.ModuleList(nn.Linear(sub_size, sub_size, bias=False) for _ in range(sub_layers))
        self.sub_kans = nn.ModuleList(
            KANLinear(sub_size, sub_size, bias, basis=basis, **options) for _ in range(sub_layers)
        )
        self.sub_memory = _SubMemory(memory_size)
        self.output_gate = nn.Linear(memory_size, hidden_size, bias)
        self.to(device, dtype)

    def project_input(self, x: Tensor) -> Tensor:
        return torch.cat([self.input_projection(x), self.sub_input(x)], dim=-1)

    def create_step_function(self) -> StepFunction:
        sub_kans = [_bind_parameters(layer) for layer in self.sub_kans]
        sub_projections = list(self.sub_recurrent)
        split_sizes = [3 * self.hidden_size] + [self.sub_size] * len(sub_kans)

        def run_step(projected: Tensor, state: State) -> State:
            hidden, cell_state, memories = state
            input_terms, *sub_inputs = projected.split(split_sizes, dim=1)
            sub_memories = memories.split(self.sub_size, dim=1)
            sub_layers = zip(sub_kans, sub_projections, sub_inputs, sub_memories, strict=True)
            sub_outputs = torch.cat([kan(x + recurrent(memory)) for kan, recurrent, x, memory in sub_layers], dim=1)
            gates = torch.sigmoid(input_terms + self.recurrent_projection(hidden))
            input_gate, forget_gate, candidate = gates.chunk(3, dim=1)
            cell_state = torch.addcmul(forget_gate * cell_state, input_gate, candidate)
            hidden = self.output_gate(sub_outputs).sigmoid() * cell_state.tanh()
            return hidden, cell_state, self.sub_memory(memories, sub_outputs)

        return run_step
