"""Recurrent layers, which run the cells of `kanzoo.layers.cells` over sequences with the interface of torch.nn."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from kanzoo.errors import KanzooError, check_fraction, check_int
from kanzoo.layers.cells import Cell, KANGRUCell, KANLSTMCell, KANRNNCell, PublicState, TKANCell, to_public_state
from kanzoo.layers.torch_interop import record_forward
from kanzoo.ops.updates import State

# `(step_count, batch_size)` of consecutive steps with the same batch size. Only a packed sequence has several segments.
Segment = tuple[int, int]


class Recurrent(nn.Module):
    """The base class of recurrent layers. It takes the arguments of `nn.GRU`, and passes `cell_kwargs` to each cell.

    Attributes:
        cells: A cell for each layer and direction, in the order of the state's first axis.
    """

    cell_class: type[Cell]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        **cell_kwargs: Any,
    ) -> None:
        super().__init__()
        check_int("num_layers", num_layers)
        check_fraction("dropout", dropout)
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.batch_first = batch_first
        self.dropout = dropout
        self.bidirectional = bool(bidirectional)
        cells: list[Cell] = []
        layer_input_size = input_size
        for _ in range(num_layers):
            for _ in range(self._direction_count):
                cells.append(self.cell_class(layer_input_size, hidden_size, bias, **cell_kwargs))
            layer_input_size = self._direction_count * cells[-1].state_sizes[0]
        self.cells = cast(Sequence[Cell], nn.ModuleList(cells))

    @property
    def _direction_count(self) -> int:
        return 2 if self.bidirectional else 1

    def flatten_parameters(self) -> None:
        """Do nothing. Code written for torch.nn calls this method to prepare the weights for cuDNN."""

    def forward(
        self, input: Tensor | PackedSequence, hx: Tensor | Sequence[Tensor] | None = None
    ) -> tuple[Tensor | PackedSequence, PublicState]:
        """Run all layers over a batch of sequences.

        Args:
            input: Shape `(steps, batch, input_size)`, `(batch, steps, input_size)` with `batch_first`, or
                `(steps, input_size)` without a batch. It may also be a `PackedSequence`.
            hx: The initial state, with the structure and shapes of the final state. The default is zeros.

        Returns:
            `(output, state)`. `output` holds the last layer's `h` at each step. It has the layout of `input`, and its
            last axis concatenates the directions. `state` is the final state: `h` for an RNN or a GRU, `(h, c)` for an
            LSTM, and `(h, c, memories)` for a TKAN. The class gives their shapes, which have no batch axis if `input`
            has none.
        """
        if isinstance(input, Proxy):
            return record_forward(Recurrent, self, input, hx)
        data = input.data if isinstance(input, PackedSequence) else input
        if data.ndim not in (2, 3) or data.shape[-1] != self.input_size:
            raise KanzooError(
                f"{type(self).__name__} takes 2 or 3 axes, the last of {self.input_size} features, "
                f"but got shape {tuple(data.shape)}."
            )
        if isinstance(input, PackedSequence):
            return self._run_packed(input, hx)

        is_batched = input.ndim == 3
        if not is_batched:
            time_major = input[:, None]
        elif self.batch_first:
            time_major = input.transpose(0, 1)
        else:
            time_major = input
        step_count, batch_size = time_major.shape[:2]
        check_int("The sequence's length", step_count)
        leading_shape = (len(self.cells), batch_size) if is_batched else (len(self.cells),)
        state = self.cells[0].prepare_state(hx, leading_shape, input)
        state = tuple(tensor.reshape(len(tensor), batch_size, tensor.shape[-1]) for tensor in state)

        rows, final_state = self._run_layers(time_major.flatten(0, 1), [(step_count, batch_size)], state)
        if not is_batched:
            return rows, to_public_state(tuple(tensor[:, 0] for tensor in final_state))
        output = torch.unflatten(rows, 0, (step_count, batch_size))
        return output.transpose(0, 1) if self.batch_first else output, to_public_state(final_state)

    def _run_packed(
        self, packed: PackedSequence, hx: Tensor | Sequence[Tensor] | None
    ) -> tuple[PackedSequence, PublicState]:
        batch_sizes = packed.batch_sizes.tolist()
        state = self.cells[0].prepare_state(hx, (len(self.cells), batch_sizes[0]), packed.data)
        segments = [(len(list(steps)), batch_size) for batch_size, steps in groupby(batch_sizes)]
        rows, final_state = self._run_layers(packed.data, segments, _permute_batch(state, packed.sorted_indices))
        return packed._replace(data=rows), to_public_state(_permute_batch(final_state, packed.unsorted_indices))

    def _run_layers(self, rows: Tensor, segments: list[Segment], state: State) -> tuple[Tensor, State]:
        """Return the last layer's output and the final state. `rows` and the output are as `PackedSequence.data`."""
        final_states = []
        for layer_index in range(self.num_layers):
            rows = F.dropout(rows, self.dropout, self.training and layer_index > 0)
            outputs = []
            for direction in range(self._direction_count):
                cell_index = layer_index * self._direction_count + direction
                initial_state = tuple(tensor[cell_index] for tensor in state)
                output, final_state = _run_cell(self.cells[cell_index], rows, segments, initial_state, direction == 1)
                outputs.append(output)
                final_states.append(final_state)
            rows = torch.cat(outputs, dim=1)
        return rows, tuple(torch.stack(tensors) for tensors in zip(*final_states, strict=True))


def _run_cell(cell: Cell, rows: Tensor, segments: list[Segment], state: State, reverse: bool) -> tuple[Tensor, State]:
    """Run `cell` in one direction, and return its output in the layout of `rows` and its final state."""
    projected_rows = cell.project_input(rows)
    is_ragged = len(segments) > 1
    if is_ragged:
        chunks = projected_rows.split([step_count * batch_size for step_count, batch_size in segments])
    else:
        chunks = (projected_rows,)
    run_sequence = cell.create_sequence_function()
    stride = -1 if reverse else 1
    outputs = []
    for chunk, (step_count, batch_size) in zip(chunks[::stride], segments[::stride], strict=True):
        projected = torch.unflatten(chunk, 0, (step_count, batch_size))
        active_state = tuple(tensor[:batch_size] for tensor in state) if is_ragged else state
        output, next_state = run_sequence(projected.flip(0) if reverse else projected, active_state)
        outputs.append((output.flip(0) if reverse else output).flatten(0, 1))
        if is_ragged:
            # Sequences that have ended, or that have not begun in reverse, keep their state.
            pairs = zip(next_state, state, strict=True)
            next_state = tuple(torch.cat([updated, previous[batch_size:]]) for updated, previous in pairs)
        state = next_state
    return torch.cat(outputs[::stride]), state


def _permute_batch(state: State, indices: Tensor | None) -> State:
    return state if indices is None else tuple(tensor.index_select(1, indices) for tensor in state)


class KANRNN(Recurrent):
    """A multilayer Elman RNN with KAN projections, with the interface of `nn.RNN`.

    The state `h` is `(num_layers * directions, batch, hidden_size)`, where `directions` is 1 or 2.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features in the hidden state.
        num_layers: The number of stacked layers.
        nonlinearity: `"tanh"` or `"relu"`.
        bias: Whether the projections have a bias.
        batch_first: Whether the input and output are `(batch, steps, features)`, not `(steps, batch, features)`.
        dropout: The dropout probability between layers, in training mode.
        bidirectional: Whether each layer also runs in reverse, which doubles the output features.
        kan: Which projections are KAN layers: `"both"`, `"input"` or `"recurrent"`. The remaining one is `nn.Linear`.
        basis: The basis of the KAN projections, from `kanzoo.list_bases()`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        **options: Options of the basis, such as `grid_size`. With `"tanh"`, a recurrent projection's `grid_range` is
            always (-1, 1).
    """

    cell_class = KANRNNCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        kan: str = "both",
        basis: str = "bspline",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        options.update(nonlinearity=nonlinearity, kan=kan, basis=basis, device=device, dtype=dtype)
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, **options)


class KANGRU(Recurrent):
    """A multilayer GRU with KAN projections, with the interface of `nn.GRU`.

    The state `h` is `(num_layers * directions, batch, hidden_size)`, where `directions` is 1 or 2.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features in the hidden state.
        num_layers: The number of stacked layers.
        bias: Whether the projections have a bias.
        batch_first: Whether the input and output are `(batch, steps, features)`, not `(steps, batch, features)`.
        dropout: The dropout probability between layers, in training mode.
        bidirectional: Whether each layer also runs in reverse, which doubles the output features.
        kan: Which projections are KAN layers: `"both"`, `"input"` or `"recurrent"`. The remaining one is `nn.Linear`.
        basis: The basis of the KAN projections, from `kanzoo.list_bases()`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        **options: Options of the basis, such as `grid_size`. A recurrent projection's `grid_range` is always (-1, 1).
    """

    cell_class = KANGRUCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        kan: str = "both",
        basis: str = "bspline",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        options.update(kan=kan, basis=basis, device=device, dtype=dtype)
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, **options)


class KANLSTM(Recurrent):
    """A multilayer LSTM with KAN projections, with the interface of `nn.LSTM`.

    The state is `(h, c)`. `h` is `(num_layers * directions, batch, proj_size or hidden_size)`, and `c` is
    `(num_layers * directions, batch, hidden_size)`, where `directions` is 1 or 2.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features in the cell state.
        num_layers: The number of stacked layers.
        bias: Whether the input and recurrent projections have a bias.
        batch_first: Whether the input and output are `(batch, steps, features)`, not `(steps, batch, features)`.
        dropout: The dropout probability between layers, in training mode.
        bidirectional: Whether each layer also runs in reverse, which doubles the output features.
        proj_size: If positive, a linear layer projects `h` to this size. Less than `hidden_size`.
        kan: Which projections are KAN layers: `"both"`, `"input"` or `"recurrent"`. The remaining one is `nn.Linear`.
        basis: The basis of the KAN projections, from `kanzoo.list_bases()`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        **options: Options of the basis, such as `grid_size`. Without `proj_size`, a recurrent projection's `grid_range`
            is always (-1, 1).
    """

    cell_class = KANLSTMCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        proj_size: int = 0,
        kan: str = "both",
        basis: str = "bspline",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        options.update(proj_size=proj_size, kan=kan, basis=basis, device=device, dtype=dtype)
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, **options)


class TKAN(Recurrent):
    """A multilayer temporal KAN (see `TKANCell`), with the input and output layouts of `nn.LSTM`.

    The state is `(h, c, memories)`. `h` and `c` are `(num_layers * directions, batch, hidden_size)`, and `memories` is
    `(num_layers * directions, batch, sub_layers * sub_size)`, where `directions` is 1 or 2.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features in the hidden state and in the cell state.
        num_layers: The number of stacked layers.
        bias: Whether the input projections, the sub-layers and the output gates have a bias.
        batch_first: Whether the input and output are `(batch, steps, features)`, not `(steps, batch, features)`.
        dropout: The dropout probability between layers, in training mode.
        bidirectional: Whether each layer also runs in reverse, which doubles the output features.
        sub_layers: The number of KAN sub-layers in each cell.
        sub_size: The number of features of each sub-layer.
        basis: The basis of the sub-layers, from `kanzoo.list_bases()`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        **options: Options of the basis, such as `grid_size`.
    """

    cell_class = TKANCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        sub_layers: int = 2,
        sub_size: int = 16,
        basis: str = "bspline",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        options.update(sub_layers=sub_layers, sub_size=sub_size, basis=basis, device=device, dtype=dtype)
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, **options)
