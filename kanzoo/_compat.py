"""The private torch names that have no public equivalent. `tests/test_compat.py` tests each of them."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

# Operations on lists of tensors. They are public, as `torch.foreach`, only after the minimum torch version.
foreach_add_ = torch._foreach_add_
foreach_lerp = torch._foreach_lerp
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_

# The public `F.scaled_mm` has no CPU implementation in torch 2.11.
scaled_mm = torch._scaled_mm

# The name under which the wrapper that `torch.compile` returns holds the original module.
_COMPILED_CHILD = "_orig_mod"
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """Return whether `torch.export` is tracing. In torch 2.11 the public function is true under any compile."""
    if _HAS_EXPORT_FLAG:
        return torch.compiler._is_exporting_flag  # type: ignore[attr-defined]
    return torch.compiler.is_exporting()


def is_transform_active() -> bool:
    """Return whether a `torch.func` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched_gradient(grad: Tensor) -> bool:
    """Return whether `grad` comes from `torch.autograd.grad(..., is_grads_batched=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def is_dispatch_mode_active() -> bool:
    """Return whether a mode such as `FlopCounterMode`, `FakeTensorMode` or `make_fx` intercepts torch's operators."""
    return torch._C._len_torch_dispatch_stack() > 0


def has_hooks(module: nn.Module) -> bool:
    """Return whether calling `module` would run a forward or backward hook that is registered on it."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


@contextmanager
def unwrap_compiled_modules(module: nn.Module) -> Iterator[None]:
    """Temporarily replace each `torch.compile` wrapper below `module` with the module that it wraps."""
    with ExitStack() as stack:
        for name, child in list(module._modules.items()):
            stack.callback(module._modules.__setitem__, name, child)
            while child is not None and _COMPILED_CHILD in child._modules:
                child = module._modules[name] = child._modules[_COMPILED_CHILD]
            if child is not None:
                stack.enter_context(unwrap_compiled_modules(child))
        yield


def remove_compiled_prefixes(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state_dict` with the keys that it would have without `torch.compile` wrappers."""
    return {name.replace(f"{_COMPILED_CHILD}.", ""): tensor for name, tensor in state_dict.items()}


def load_torch_library() -> ctypes.CDLL:
    """Return the shared library that exports torch's stable C functions."""
    # Except on Windows, a symbol lookup also searches the libraries that the extension module links to.
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)


class FullPrecisionKnots(nn.Module):
    """A module whose `knots` follow its device, but not a cast to 16 bits, which would merge close knots."""

    knots: Tensor | None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        original_knots = self.knots
        super()._apply(fn, recurse)
        if original_knots is not None and self.knots is not None and self.knots.element_size() < 4:
            self.knots = original_knots.to(self.knots.device)
        return self
