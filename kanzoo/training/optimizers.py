"""Creates Muon with AdamW, or AdamW alone. A KAN model and its MLP baseline get the same parameter groups."""

from collections import defaultdict
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from kanzoo._compat import foreach_add_, foreach_lerp, foreach_lerp_, foreach_mul_
from kanzoo.errors import KanzooError
from kanzoo.training.distributed import distribute_like, gather_like, get_local_shard
from kanzoo.training.settings import SOLVERS, TrainSettings

ParameterGroup = dict[str, Any]
# An output head counts as an embedding.
_ParameterKind = Literal["matrix", "embedding", "vector", "function"]

# The maximum size of a stack of matrices that is orthogonalized at once.
_MAX_STACK_NUMEL = 1 << 25
# The typical root mean square of an AdamW update, to which `match_rms_adamw` scales Muon's.
_ADAMW_UPDATE_RMS = 0.2


class BatchedMuon(Optimizer):
    """`torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, a faster step, and support for convolution weights.

    Matrices of equal shape are orthogonalized as one batch. A CPU uses float32, because bf16 can be 25 times slower.
    """

    def __init__(self, parameters: ParamsT, **options: Any) -> None:
        torch_muon = torch.optim.Muon([torch.zeros(1, 1, requires_grad=True)], **options)
        super().__init__(parameters, torch_muon.defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters_by_shape: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameters_by_shape[parameter.shape].append(parameter)
            for parameters in parameters_by_shape.values():
                stack_size = max(1, _MAX_STACK_NUMEL // parameters[0].numel())
                for start in range(0, len(parameters), stack_size):
                    self._update_parameters(parameters[start : start + stack_size], group)

    def _update_parameters(self, parameters: list[Tensor], group: ParameterGroup) -> None:
        for parameter in parameters:
            if "momentum_buffer" not in self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        # Under FSDP, only the orthogonalization needs full matrices.
        shards = [get_local_shard(parameter) for parameter in parameters]
        gradients = [get_local_shard(parameter.grad) for parameter in parameters if parameter.grad is not None]
        momenta = [get_local_shard(self.state[parameter]["momentum_buffer"]) for parameter in parameters]
        foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        nesterov_momenta = foreach_lerp(gradients, momenta, group["momentum"])
        directions = torch.stack(list(map(gather_like, nesterov_momenta, parameters))).flatten(2)
        updates = _orthogonalize_matrices(directions, group).to(directions.dtype).contiguous()
        step_size = _ADAMW_UPDATE_RMS * group["lr"] * max(updates.shape[1:]) ** 0.5
        local_updates = [
            get_local_shard(distribute_like(update, parameter))
            for update, parameter in zip(updates.view(-1, *parameters[0].shape), parameters, strict=True)
        ]
        foreach_mul_(shards, 1 - group["lr"] * group["weight_decay"])
        foreach_add_(shards, local_updates, alpha=-step_size)


def _orthogonalize_matrices(stack: Tensor, group: ParameterGroup) -> Tensor:
    """Apply the Newton-Schulz iteration to `stack`, of shape `(matrices, rows, columns)`."""
    if stack.shape[1] > stack.shape[2]:
        return _orthogonalize_matrices(stack.mT, group).mT
    stack = stack / torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    stack = stack if stack.is_cpu else stack.bfloat16()
    linear, cubic, quintic = group["ns_coefficients"]
    for _ in range(group["ns_steps"]):
        gram = stack @ stack.mT
        stack = torch.baddbmm(stack, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), stack, beta=linear)
    return stack


def create_optimizers(model: nn.Module, head: nn.Module, settings: TrainSettings) -> list[Optimizer]:
    """Create the optimizers for the trainable parameters of `model`, whose output layer is `head`.

    Each parameter group has a `rate_scale`, by which the trainer multiplies the scheduled learning rate.
    """
    if settings.optimizer in SOLVERS:
        raise KanzooError(f"The optimizer {settings.optimizer} is for the pde job: use muon or adamw.")
    kinds: dict[Tensor, _ParameterKind] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad:
                kinds.setdefault(parameter, _classify_parameter(module, name, parameter, head))

    def create_groups(kind: _ParameterKind, weight_decay: float, rate_scale: float = 1.0) -> list[ParameterGroup]:
        """Return a list of one group, or an empty list if no parameter is of this kind."""
        parameters = [parameter for parameter in kinds if kinds[parameter] == kind]
        return [{"params": parameters, "weight_decay": weight_decay, "rate_scale": rate_scale}] if parameters else []

    matrix_groups = create_groups("matrix", settings.weight_decay)
    adamw_groups = [
        *create_groups("embedding", settings.weight_decay),
        *create_groups("vector", 0.0),
        *create_groups("function", 0.0, settings.function_rate),
    ]
    optimizers: list[Optimizer] = []
    if settings.optimizer == "muon" and matrix_groups:
        optimizers.append(BatchedMuon(matrix_groups, adjust_lr_fn="match_rms_adamw"))
    else:
        adamw_groups = matrix_groups + adamw_groups
    if adamw_groups:
        optimizers.append(torch.optim.AdamW(adamw_groups, betas=(0.9, 0.95), fused=True))
    return optimizers


def _classify_parameter(module: nn.Module, name: str, parameter: Tensor, head: nn.Module) -> _ParameterKind:
    if parameter.ndim < 2:
        return "vector"
    # Coefficients, shifts and scales parameterize a function. Only a weight is a linear map.
    if not name.startswith("weight"):
        return "function"
    return "embedding" if module is head or isinstance(module, nn.Embedding) else "matrix"


def get_parameters(optimizer: Optimizer) -> list[Tensor]:
    """Return the optimizer's parameters in the order in which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def load_optimizer_state(optimizer: Optimizer, state: dict[int, dict[str, Any]]) -> None:
    """Load unsharded per-parameter `state`, sharding it like the parameters. The parameter groups stay unchanged."""
    for index, parameter in enumerate(get_parameters(optimizer)):
        for name, value in state.get(index, {}).items():
            if torch.is_tensor(value):
                state[index][name] = distribute_like(value, parameter)
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
