"""LoRA for KAN layers. Importing this module adds it to PEFT, which has no registry for other libraries' layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, LoraModel
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer, _maybe_include_all_linear_layers
from torch import Tensor, nn

from kanzoo.errors import KanzooError
from kanzoo.layers.conv import KANConvNd
from kanzoo.layers.linear import ProductLayer

_ALL_LINEAR = "all-linear"


class KANLoraLinear(lora.Linear):
    """Adds a low-rank matrix to a KAN layer's coefficients, so it changes every edge function and merges exactly."""

    @property
    def lora_variants(self) -> dict[tuple[str, ...], None]:
        # DoRA and the other variants assume that the layer is linear in its input.
        return {(): None}

    def _get_in_out_features(self, module: nn.Module) -> tuple[int, int]:
        weight = module.get_parameter("weight")
        return weight.shape[1], weight.shape[0]

    def get_delta_weight(self, adapter: str) -> Tensor:
        return self._compute_update(adapter, self.lora_A[adapter].get_parameter("weight"))

    def _compute_update(self, adapter: str, down_weight: Tensor) -> Tensor:
        update = self.scaling[adapter] * self.lora_B[adapter].weight @ down_weight
        return update.to(self.weight.dtype)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("adapter_names") is not None:
            raise KanzooError("KAN layers do not support adapter_names: select one adapter with set_adapter.")
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        parameters = {"weight": self.weight}
        for adapter in filter(self.lora_A.__contains__, self.active_adapters):
            # The kernels never store the basis features, so dropout acts on the weights that multiply them.
            down_weight = self.lora_dropout[adapter](self.lora_A[adapter].weight)
            parameters["weight"] = parameters["weight"] + self._compute_update(adapter, down_weight)
        return torch.func.functional_call(self.base_layer, parameters, (x, *args), kwargs)


def _configure_kan_targets(config: LoraConfig, model: nn.Module) -> None:
    """Give `config` default targets for a kanzoo model, and make it support the KAN layers of any model."""
    model_type = getattr(getattr(model, "config", None), "model_type", "")
    is_unset = config.target_modules is None and not config.target_parameters
    uses_defaults = is_unset and model_type.startswith(("kan_", "kanzoo_"))
    has_kan_layers = any(isinstance(module, ProductLayer) for module in model.modules())
    if not (uses_defaults or has_kan_layers):
        return
    config._register_custom_module({ProductLayer: _create_lora_layer})  # type: ignore[dict-item]
    if uses_defaults or str(config.target_modules).lower() == _ALL_LINEAR:
        config.target_modules = _ALL_LINEAR
        linear_names = _maybe_include_all_linear_layers(config, model).target_modules
        other_names = _find_layer_names(model, _is_default_target if uses_defaults else _is_dense_kan_layer)
        config.target_modules = {*linear_names, *other_names}  # type: ignore[assignment]


def _is_dense_kan_layer(layer: nn.Module) -> bool:
    return isinstance(layer, ProductLayer) and not isinstance(layer, KANConvNd)


def _is_default_target(layer: nn.Module) -> bool:
    # PEFT cannot merge an adapter into a grouped `nn.Conv2d`.
    return isinstance(layer, ProductLayer) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)


def _find_layer_names(model: nn.Module, is_target: Callable[[nn.Module], bool]) -> list[str]:
    """Return the names of the layers that `is_target` accepts. An adapted layer has the name of its wrapper."""
    wrapper_prefixes = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, BaseTunerLayer))
    return [
        name
        for name, module in model.named_modules()
        if is_target(module.get_base_layer() if isinstance(module, BaseTunerLayer) else module)
        and not name.startswith(wrapper_prefixes)
    ]


def _create_lora_layer(base_layer: nn.Module, adapter_name: str, config: LoraConfig, **kwargs: Any) -> KANLoraLinear:
    if config.lora_bias or config.init_lora_weights not in (True, False, "gaussian"):
        raise KanzooError("LoRA on KAN layers needs lora_bias=False, and init_lora_weights=True, False or 'gaussian'.")
    return KANLoraLinear(base_layer, adapter_name, config=config, **kwargs)


_inject_adapter = LoraModel.inject_adapter


@functools.wraps(_inject_adapter)
def _inject_kan_adapter(tuner: LoraModel, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    # AdaLoRA subclasses LoraModel, with layers of its own.
    if type(tuner) is LoraModel:
        _configure_kan_targets(tuner.peft_config[adapter_name], model)
    _inject_adapter(tuner, model, adapter_name, *args, **kwargs)


LoraModel.inject_adapter = _inject_kan_adapter  # type: ignore[method-assign, assignment]
