"""What the recurrent text models and the forecaster share: their base class, and the call of the recurrent stack."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from transformers import initialization

from kanzoo.errors import KanzooError
from kanzoo.layers.cells import State, to_public_state
from kanzoo.models.base import KANPreTrainedModel, is_zero_initialized
from kanzoo.models.rnn_config import KANRNNConfig

# A recurrent module, or one of its layers. It maps `(input, initial_state)` to `(output, final_state)`.
type _Recurrence = Callable[[Any, Any], Any]


class RecurrentPreTrainedModel(KANPreTrainedModel):
    """Uses torch.nn's default initialization, which suits a recurrent network better than transformers' default."""

    config: KANRNNConfig

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            initialization.normal_(module.weight)
        elif isinstance(module, nn.Linear | nn.RNNBase) and not is_zero_initialized(module):
            fan_in = module.in_features if isinstance(module, nn.Linear) else module.hidden_size
            bound = fan_in**-0.5
            for parameter in module.parameters():
                initialization.uniform_(parameter, -bound, bound)
        else:
            super()._init_weights(module)


def run_recurrent_stack(
    stack: Any, x: Tensor, state: State | None = None, mask: Tensor | None = None, output_all_layers: bool = False
) -> tuple[list[Tensor], State]:
    """Return the output of the last layer of `stack`, or of each layer, and the final state.

    Args:
        stack: The result of `KANRNNConfig.build_recurrent_stack`.
        x: The input, of shape `(batch, steps, features)`.
        state: The initial state, as tensors of shape `(layers, batch, ...)`.
        mask: Whether each step changes the state, of shape `(batch, steps)`.
        output_all_layers: Whether to run the layers separately, since `stack` returns only the last output.
    """
    if not output_all_layers or stack.num_layers == 1:
        output, final_state = _run_recurrence(stack, x, state, mask)
        return [output], final_state
    outputs, final_states = [], []
    for index in range(stack.num_layers):
        x = F.dropout(x, stack.dropout, stack.training and index > 0)
        layer_state = None if state is None else tuple(tensor[index : index + 1] for tensor in state)
        x, final_state = _run_recurrence(_select_layer(stack, index), x, layer_state, mask)
        outputs.append(x)
        final_states.append(final_state)
    return outputs, tuple(torch.cat(tensors) for tensors in zip(*final_states, strict=True))


def _select_layer(stack: Any, index: int) -> _Recurrence:
    """Return a one-layer recurrence that shares the parameters of layer `index` of `stack`."""
    input_size = stack.input_size if index == 0 else stack.hidden_size
    if not isinstance(stack, nn.RNNBase):
        view = copy.copy(stack)
        # Assigning `cells` as an attribute would change the submodule table that the copy shares with `stack`.
        vars(view).update(cells=[stack.cells[index]], num_layers=1, input_size=input_size)
        return view.forward
    layer_class = getattr(nn, stack.mode.partition("_")[0])
    layer = layer_class(input_size, stack.hidden_size, batch_first=True, device="meta").train(stack.training)
    # Copies, because cuDNN moves a module's weights into its own buffer.
    parameters = {name: getattr(stack, name.replace("_l0", f"_l{index}")).clone() for name in layer.state_dict()}
    return lambda x, state: torch.func.functional_call(layer, parameters, (x, state))


def _run_recurrence(
    recurrence: _Recurrence, x: Tensor, state: State | None, mask: Tensor | None
) -> tuple[Tensor, State]:
    initial_state = None if state is None else to_public_state(state)
    if mask is None or mask.all():
        output, final_state = recurrence(x, initial_state)
    else:
        output, final_state = _run_masked_recurrence(recurrence, x, mask, initial_state)
    return output, (final_state,) if isinstance(final_state, Tensor) else final_state


def _run_masked_recurrence(
    recurrence: _Recurrence, x: Tensor, mask: Tensor, initial_state: Tensor | State | None
) -> tuple[Tensor, Tensor | State]:
    """Run the recurrence so that masked tokens, at any position, do not change the state."""
    lengths = mask.sum(1)
    if not lengths.all():
        raise KanzooError("A row of attention_mask is all zeros: every sequence needs an unmasked token.")
    # Packing requires the padding at the end of each row.
    permutation = (~mask).long().argsort(dim=1, stable=True)
    right_padded = x.take_along_dim(permutation[..., None], 1)
    packed = pack_padded_sequence(right_padded, lengths.cpu(), batch_first=True, enforce_sorted=False)
    packed_output, final_state = recurrence(packed, initial_state)
    hidden_states, _ = pad_packed_sequence(packed_output, batch_first=True, total_length=x.shape[1])
    return hidden_states.take_along_dim(permutation.argsort(dim=1)[..., None], 1), final_state
