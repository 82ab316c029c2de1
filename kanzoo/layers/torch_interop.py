"""Makes KAN layers work like built-in layers with `torch.fx`, nested tensors and `nn.Transformer`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy


def record_forward(forward_class: type[nn.Module], layer: nn.Module, x: Proxy, *arguments: object) -> Any:
    """Add `forward_class.forward(layer, x, *arguments)` to a `torch.fx` graph as one node, as for a built-in layer."""
    tracer: Any = x.tracer
    if layer is not tracer.root:
        return tracer.create_proxy("call_function", call_forward, (layer, forward_class.__name__, x, *arguments), {})

    # A graph cannot refer to its own root, so a function that holds the layer receives the graph's tensors.
    def call_root_layer(tensors: dict[str, Tensor], *inputs: object) -> Any:
        return torch.func.functional_call(_ForwardWrapper(forward_class, layer), tensors, inputs)

    tensors = {f"layer.{name}": tensor for name, tensor in (*layer.named_parameters(), *layer.named_buffers())}
    return tracer.create_proxy("call_function", call_root_layer, (tensors, x, *arguments), {})


def call_forward(layer: nn.Module, class_name: str, *inputs: object) -> Any:
    """Run the `forward` of one of the layer's base classes. A subclass's own `forward` is already in the graph."""
    forward_class: Any = next(cls for cls in reversed(type(layer).__mro__) if cls.__name__ == class_name)
    return forward_class.forward(layer, *inputs)


class _ForwardWrapper(nn.Module):
    """Wraps `forward_class.forward(layer, ...)` in a module, as `functional_call` requires."""

    def __init__(self, forward_class: type[nn.Module], layer: nn.Module) -> None:
        super().__init__()
        self.forward_class = forward_class
        self.layer = layer

    def forward(self, *inputs: object) -> Any:
        return self.forward_class.forward(self.layer, *inputs)


def map_nested(function: Callable[..., Tensor], x: Any, *extra_inputs: Tensor | None) -> Tensor:
    """Apply the row-wise `function` to the nested tensor `x` and to `extra_inputs` with the same structure."""
    if x.layout == torch.jagged:
        values = function(*(None if tensor is None else tensor.values() for tensor in (x, *extra_inputs)))
        return torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths())
    rows = function(*(None if tensor is None else torch.cat(tensor.unbind()) for tensor in (x, *extra_inputs)))
    return torch.nested.as_nested_tensor(list(rows.split([len(component) for component in x.unbind()])))


def disable_encoder_fast_path(layer_class: type[nn.Module]) -> None:
    """Keep `nn.TransformerEncoderLayer` from bypassing a child that is a `layer_class`.

    In evaluation mode, it passes its children's weights to one fused kernel unless it has a forward hook.
    """

    def add_hook(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is None or not isinstance(parent, nn.TransformerEncoderLayer):
            return
        if any(isinstance(module, layer_class) for module in child.modules()):
            parent.register_forward_pre_hook(_keep_inputs)

    nn.modules.module.register_module_module_registration_hook(add_hook)


def _keep_inputs(module: nn.Module, inputs: tuple[object, ...]) -> None:
    """Leave the inputs unchanged. The presence of this hook is what disables the fused kernel."""
