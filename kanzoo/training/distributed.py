"""Enables FSDP2, and converts between sharded and full tensors. The conversions also accept unsharded tensors."""

import functools
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import Tensor, nn

from kanzoo.errors import KanzooError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def create_fsdp_plugin() -> FullyShardedDataParallelPlugin:
    """Create a plugin that makes each block an FSDP unit. Its other options come from the launcher."""
    plugin = FullyShardedDataParallelPlugin(
        auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False, activation_checkpointing=False
    )
    if plugin.fsdp_version != 2:
        raise KanzooError("kanzoo shards with FSDP2: launch it with --fsdp_version 2.")
    return plugin


def enable_fsdp(accelerator: Accelerator, plugin: FullyShardedDataParallelPlugin) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    if accelerator.num_processes > 1:
        # On CPUs Accelerate would silently use DDP.
        accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = plugin
        # Weights stay in float32 and autocast selects the compute dtype, as on one device.
        plugin.mixed_precision_policy = MixedPrecisionPolicy()


def create_cpu_group(timeout: timedelta) -> "torch.distributed.ProcessGroup":
    """Create a Gloo group of all processes. It does not synchronize a GPU, and it detects a dead process at once."""
    return cast("torch.distributed.ProcessGroup", torch.distributed.new_group(backend="gloo", timeout=timeout))


def is_sharded(value: object) -> TypeGuard["DTensor"]:
    return hasattr(value, "full_tensor")


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return the unsharded `tensor`. Every process must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def get_local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def gather_like(local_shard: Tensor, reference: Tensor) -> Tensor:
    """Return the full tensor of which `local_shard` is this process's shard, in the layout of `reference`."""
    if not is_sharded(reference):
        return local_shard
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        local_shard, reference.device_mesh, reference.placements, shape=reference.shape, stride=reference.stride()
    ).full_tensor()


def distribute_like(tensor: Tensor, reference: Tensor) -> Tensor:
    """Shard `tensor`, which every process has in full, like `reference` if their shapes are equal."""
    if not is_sharded(reference) or tensor.shape != reference.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        tensor.to(reference.device), reference.device_mesh, reference.placements, src_data_rank=None
    )


def gather_state_dict(model: nn.Module, keep_tensors: bool) -> dict[str, Tensor | None] | None:
    """Return a sharded model's full state dict on the CPU, or `None` if the model is not sharded.

    Every process must call it. Without `keep_tensors`, the values are `None`, which saves memory.
    """
    state_dict = model.state_dict(keep_vars=True)
    if not any(map(is_sharded, state_dict.values())):
        return None

    # Cached, so that tied weights stay one tensor.
    @functools.cache
    def gather_entry(name: str) -> Tensor | None:
        tensor = gather_full_tensor(state_dict[name].detach())
        return tensor.cpu() if keep_tensors else None

    first_name_by_id = {id(tensor): name for name, tensor in reversed(state_dict.items())}
    return {name: gather_entry(first_name_by_id[id(tensor)]) for name, tensor in state_dict.items()}


def extract_local_state(state: Any) -> Any:
    """Return nested dicts and lists with each sharded tensor replaced by `{"rows": local_shard}`."""
    if isinstance(state, dict):
        return {key: extract_local_state(value) for key, value in state.items()}
    if isinstance(state, list):
        return [extract_local_state(value) for value in state]
    return {"rows": state.to_local()} if is_sharded(state) else state


def merge_local_states(states: list[Any]) -> Any:
    """Return the unsharded state, from the result of `extract_local_state` on each process in rank order."""
    first_state = states[0]
    if isinstance(first_state, dict) and first_state.keys() == {"rows"}:
        return torch.cat([state["rows"] for state in states])
    if isinstance(first_state, dict):
        return {key: merge_local_states([state[key] for state in states]) for key in first_state}
    if isinstance(first_state, list):
        return [merge_local_states(list(values)) for values in zip(*states, strict=True)]
    return first_state
