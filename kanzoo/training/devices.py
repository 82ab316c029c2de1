"""Selects the device and precision of a job, and configures its processes."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import joblib
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

from kanzoo.errors import KanzooError
from kanzoo.ops import fp8
from kanzoo.training.distributed import create_cpu_group, create_fsdp_plugin, enable_fsdp
from kanzoo.training.task import Batch

# Parameter numbers of glibc's `mallopt`, and the values to set.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_TRIM_THRESHOLD_BYTES = 1 << 30
_MMAP_THRESHOLD_BYTES = 1 << 25


def create_accelerator(
    precision: str, timeout: float = 1800, can_shard: bool = True, needs_float64: bool = False
) -> Accelerator:
    """Create the `Accelerator` for the way this process was launched.

    Args:
        precision: auto, fp32, bf16 or fp8.
        timeout: The timeout of collective operations, in seconds.
        can_shard: Whether to use FSDP if the launcher requests it.
        needs_float64: Whether to use the CPU instead of Apple's MPS device, which has no float64.
    """
    if precision == "auto":
        precision = _select_precision()
    if any(_is_env_flag_set(f"ACCELERATE_USE_{engine}") for engine in ("DEEPSPEED", "MEGATRON_LM")):
        raise KanzooError(
            "kanzoo runs on one device, with DDP or with FSDP2: launch it without DeepSpeed or Megatron-LM."
        )
    if not can_shard:
        os.environ.pop("ACCELERATE_USE_FSDP", None)
    fsdp_plugin = create_fsdp_plugin() if _is_env_flag_set("ACCELERATE_USE_FSDP") else None
    # Without `cpu=True`, Accelerate would run multiple CPU processes as independent jobs.
    is_multi_cpu = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not torch.accelerator.is_available()
    accelerator = Accelerator(
        mixed_precision="no" if precision == "fp32" else "bf16",
        # The trainer accumulates gradients and compiles, so these override the launcher's config.
        gradient_accumulation_steps=1,
        dynamo_backend="no",
        cpu=is_multi_cpu or (needs_float64 and torch.backends.mps.is_available()),
        fsdp_plugin=fsdp_plugin,
        kwargs_handlers=[
            DistributedDataParallelKwargs(gradient_as_bucket_view=True),
            InitProcessGroupKwargs(backend=None, timeout=timedelta(seconds=timeout)),
        ],
    )
    if fsdp_plugin is not None:
        enable_fsdp(accelerator, fsdp_plugin)
    if precision == "fp8":
        fp8.check_support(accelerator.device)
    return accelerator


def _select_precision() -> str:
    """Return bf16 if the launcher requests it or the GPU supports it natively, and otherwise fp32."""
    launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launcher_precision not in ("no", "bf16"):
        raise KanzooError(
            f"The launcher asks for {launcher_precision}, but kanzoo accepts only mixed_precision=no or bf16 from it: "
            "give --train.precision."
        )
    uses_gpu = torch.cuda.is_available() and not _is_env_flag_set("ACCELERATE_USE_CPU")
    supports_bf16 = uses_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if launcher_precision == "bf16" or supports_bf16 else "fp32"


def is_launched() -> bool:
    """Return whether `accelerate launch` started this process."""
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ


@contextmanager
def synchronize_without_timeout(accelerator: Accelerator) -> Iterator[None]:
    """Wait on exit until every process has finished the block. The wait fails only if a process dies."""
    if accelerator.num_processes == 1:
        yield
        return
    group = create_cpu_group(timedelta(days=30))
    yield
    torch.distributed.all_reduce(torch.zeros(1), group=group)


def configure_cpu_training(accelerator: Accelerator, thread_count: int | None) -> None:
    """Set the thread count and allocator options if the device is the CPU. They apply to the entire process."""
    if accelerator.device.type != "cpu":
        return
    # `accelerate launch` sets one thread by default, which leaves all other cores idle.
    if thread_count is None and os.environ.get("OMP_NUM_THREADS") == "1" and is_launched():
        core_count = joblib.cpu_count(only_physical_cores=True)
        thread_count = max(1, core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if thread_count is not None:
        torch.set_num_threads(thread_count)
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns a step's buffers to the kernel, which causes page faults in the next step.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)


def to_device(batch: Batch, device: torch.device) -> Batch:
    if device.type != "cuda":
        return tuple(tensor.to(device) for tensor in batch)
    # A copy from pinned memory does not wait for the previous step's kernels.
    pinned_tensors = (tensor.pin_memory() if tensor.is_cpu else tensor for tensor in batch)
    return tuple(tensor.to(device, non_blocking=True) for tensor in pinned_tensors)


def _is_env_flag_set(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes")
