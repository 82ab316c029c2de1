"""Chooses between the generated kernels and the reference, once for each formula, device and dtype."""

import importlib
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kanzoo._compat import is_batched_gradient, is_dispatch_mode_active, is_exporting, is_transform_active
from kanzoo.errors import KernelBuildError, check_choice
from kanzoo.ops.codegen.program import TranslationError

BACKENDS = ("auto", "eager", "compiled", "triton")

# A kernel's code grows with the number of basis features, except a spline's. Above the limit for `auto`, compiling
# takes many seconds, and above the limit for `compiled` it takes minutes.
_MAX_FEATURE_COUNTS = {"auto": 48, "triton": 48, "compiled": 256}
_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_INTERPRETS_TRITON = os.environ.get("TRITON_INTERPRET") == "1"
_PLAIN_TYPES = (Tensor, nn.Parameter, type(None))

_logger = logging.getLogger(__name__)
_backend = "auto"


class KernelRequest(NamedTuple):
    """`primitive` is the name of a module in `kanzoo.ops.cpu` and `kanzoo.ops.cuda`. `dtype` is that of the input."""

    primitive: str | None
    formula_key: str
    device: torch.device
    dtype: torch.dtype
    backend: str


_KERNELS: dict[KernelRequest, Any] = {}


def set_backend(name: str) -> None:
    """Select the implementation of all KAN layers in this process.

    The environment variable `KANZOO_BACKEND` sets the initial value, and the default is `"auto"`.

    Args:
        name: `"auto"` uses generated kernels (Triton on CUDA, Numba on a CPU) where they build and save time. `"eager"`
            uses the torch reference and no compiler. `"compiled"` also generates kernels that are slow to compile.
            `"triton"` is as `"auto"`, but on a CPU it uses Triton's interpreter if `TRITON_INTERPRET=1`.
    """
    global _backend
    check_choice("backend", name, BACKENDS)
    _backend = name


def get_backend() -> str:
    return _backend


def needs_reference_graph() -> bool:
    """Return whether a tracer or a transform must see an operation as plain torch calls."""
    return is_exporting() or torch.jit.is_tracing() or is_transform_active()


def needs_reference_gradients(grad: Tensor) -> bool:
    """Return whether backward needs higher or batched derivatives, which only the reference provides."""
    return torch.is_grad_enabled() or is_transform_active() or is_batched_gradient(grad)


def resolve_kernels(request: KernelRequest) -> Any:
    """Return the kernels of a primitive, or `None` if this request uses the reference."""
    if request not in _KERNELS:
        try:
            _KERNELS[request] = _create_kernels(request)
        except TranslationError as error:
            _logger.info("%s runs on the torch reference: %s", request.formula_key, error)
            _KERNELS[request] = None
        except (ImportError, KernelBuildError) as error:
            _disable_kernels(request, error)
    return _KERNELS[request]


def call_with_kernels[Result](
    function: Callable[[Any], Result], primitive: str | None, formula_key: str, *tensors: Tensor | None
) -> Result:
    """Return `function(kernels)`, where `kernels` suit `tensors`, or `function(None)` if there are no such kernels.

    Kernels compile at their first launch. If that fails, `function` is called again, so it must have no side effect.
    """
    x = tensors[0]
    assert x is not None
    device = x.device
    # Kernels read raw memory. That bypasses tensor subclasses and dispatch modes, and needs a single device.
    is_plain = all(type(tensor) in _PLAIN_TYPES and (tensor is None or tensor.device == device) for tensor in tensors)
    if not is_plain or x.numel() == 0 or is_dispatch_mode_active():
        return function(None)
    request = KernelRequest(primitive, formula_key, device, x.dtype, _backend)
    try:
        return function(resolve_kernels(request))
    except KernelBuildError as error:
        _disable_kernels(request, error)
        return function(None)


def can_build_triton(device: torch.device) -> bool:
    """Return whether Triton compiles and runs a kernel on `device`. `torch.compile` needs that on a GPU."""
    # Inductor needs compute capability 7.0.
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (7, 0):
        return False
    try:
        importlib.import_module("kanzoo.ops.cuda.tiles").launch_probe(device)
    except (ImportError, KernelBuildError):
        return False
    return True


def _create_kernels(request: KernelRequest) -> Any:
    primitive, formula_key, device, dtype, backend = request
    is_interpreted = backend == "triton" and _INTERPRETS_TRITON
    if primitive is None or backend == "eager" or device.type not in ("cpu", "cuda"):
        return None
    if dtype in _TRITON_DTYPES and (device.type == "cuda" or is_interpreted):
        target = "cuda"
    elif device.type == "cpu" and primitive != "recurrence":
        target = "cpu"
    else:
        return None
    compute_dtype = torch.float64 if dtype == torch.float64 else torch.float32
    module = importlib.import_module(f"kanzoo.ops.{target}.{primitive}")
    return module.create_kernels(formula_key, compute_dtype, _MAX_FEATURE_COUNTS[backend])


def _disable_kernels(request: KernelRequest, error: Exception) -> None:
    _KERNELS[request] = None
    warnings.warn(
        f"kanzoo cannot build its kernels for {request.device.type} and uses the slower torch reference. "
        f"Set KANZOO_BACKEND=eager to skip the attempt. Cause: {error}",
        RuntimeWarning,
        stacklevel=1,
    )


set_backend(os.environ.get("KANZOO_BACKEND") or "auto")
