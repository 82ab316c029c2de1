"""The state update of each recurrent cell. Updates are element-wise, so that kernels can be generated from them.

Each function returns the next state. `from_input` and `from_state` are the outputs of the input projection and of the
recurrent projection, as one tensor for each gate, in torch.nn's gate order.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The hidden state, then the cell's other state tensors.
State = tuple[Tensor, ...]


class Update(NamedTuple):
    """An update function with its numbers of gates and of state tensors. Calling it splits the projections by gate."""

    function: Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], State]
    gate_count: int
    state_count: int

    def __call__(self, from_input: Tensor, from_state: Tensor, state: Sequence[Tensor]) -> State:
        return self.function(from_input.chunk(self.gate_count, -1), from_state.chunk(self.gate_count, -1), state)


def _update_tanh_state(from_input: Sequence[Tensor], from_state: Sequence[Tensor], state: Sequence[Tensor]) -> State:
    return (torch.tanh(from_input[0] + from_state[0]),)


def _update_relu_state(from_input: Sequence[Tensor], from_state: Sequence[Tensor], state: Sequence[Tensor]) -> State:
    return (torch.relu(from_input[0] + from_state[0]),)


def _update_gru_state(from_input: Sequence[Tensor], from_state: Sequence[Tensor], state: Sequence[Tensor]) -> State:
    reset_gate = torch.sigmoid(from_input[0] + from_state[0])
    update_gate = torch.sigmoid(from_input[1] + from_state[1])
    candidate = torch.tanh(torch.addcmul(from_input[2], reset_gate, from_state[2]))
    return (torch.addcmul(candidate, update_gate, state[0] - candidate),)


def _update_lstm_state(from_input: Sequence[Tensor], from_state: Sequence[Tensor], state: Sequence[Tensor]) -> State:
    preactivations = [input_term + state_term for input_term, state_term in zip(from_input, from_state, strict=True)]
    input_gate, forget_gate, candidate, output_gate = preactivations
    cell_state = torch.addcmul(forget_gate.sigmoid() * state[1], input_gate.sigmoid(), candidate.tanh())
    return output_gate.sigmoid() * cell_state.tanh(), cell_state


UPDATES = {
    "tanh": Update(_update_tanh_state, gate_count=1, state_count=1),
    "relu": Update(_update_relu_state, gate_count=1, state_count=1),
    "gru": Update(_update_gru_state, gate_count=3, state_count=1),
    "lstm": Update(_update_lstm_state, gate_count=4, state_count=2),
}
