"""Reusable CPU memory for features that exist only within one call.

The C allocator returns a freed block of this size to the system, and faulting its pages in again takes as long as a
narrow layer's matrix products.
"""

import threading

import torch
from torch import Tensor

# Below the minimum the allocator reuses memory by itself. The maximum bounds what each thread keeps.
_MIN_BYTES, _MAX_BYTES = 1 << 17, 1 << 26

_thread_state = threading.local()


def allocate_matrix(x: Tensor, column_count: int, dtype: torch.dtype, is_temporary: bool) -> Tensor:
    """Return an uninitialized matrix with the rows of `x`. A temporary one is valid until this thread's next call."""
    byte_count = x.shape[0] * column_count * dtype.itemsize
    if not (is_temporary and x.is_cpu and _MIN_BYTES <= byte_count <= _MAX_BYTES):
        return x.new_empty(x.shape[0], column_count, dtype=dtype)
    if len(getattr(_thread_state, "buffer", ())) < byte_count:
        with torch.inference_mode(False):
            _thread_state.buffer = torch.empty(byte_count, dtype=torch.uint8, device="cpu")
    return _thread_state.buffer[:byte_count].view(dtype).view(-1, column_count)
