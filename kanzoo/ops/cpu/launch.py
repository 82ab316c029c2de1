"""Runs a compiled loop on torch's thread pool, and caches its machine code on disk.

Torch's pool follows `torch.set_num_threads`, and is safe in threads and in forked DataLoader workers. Numba's own pools
are not safe in both, and would compete with torch's for the cores.
"""

import ctypes
import hashlib
import importlib
import importlib.metadata
import math
import struct
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import torch
from torch import Tensor

from kanzoo._compat import load_torch_library
from kanzoo.errors import KernelBuildError, summarize_error
from kanzoo.files import get_cache_directory
from kanzoo.ops.codegen.program import Program

# The number of elements in a vector. LLVM splits a vector that is wider than the CPU's registers.
LANES = 8
ENTRY_SYMBOL = "kanzoo_loop"
# Each thread processes at least this many elements, because waking a thread takes a few microseconds.
_MIN_THREAD_NUMEL = 1 << 12
_MIN_CHUNK_ROWS, _MAX_CHUNK_COUNT = 128, 64
_CHECKSUM_SIZE = hashlib.sha256().digest_size

type Argument = Tensor | int | None
type ArgumentType = torch.dtype | type[int] | None


class _LoadedCode(NamedTuple):
    address: int
    # The engine owns the memory at `address`.
    engine: llvm.ExecutionEngine


class Loop:
    """A function `loop(begin, end, *arguments, *constants)`, compiled for each combination of argument types.

    Args:
        name: The function, as `module.function` within this package.
        constants: The last arguments, which are compiled into the code.
    """

    def __init__(self, name: str, *constants: Program | int) -> None:
        self.name, self.constants = name, constants
        self._code: dict[tuple[ArgumentType, ...], _LoadedCode] = {}

    def launch(self, task_count: int, task_numel: int, *arguments: Argument) -> None:
        """Divide `range(task_count)` among the threads. A tensor must be contiguous, and is passed as a pointer."""
        types = tuple(
            [int if isinstance(value, int) else value if value is None else value.dtype for value in arguments]
        )
        words = [value if isinstance(value, int) else 0 if value is None else value.data_ptr() for value in arguments]
        if types not in self._code:
            self._code.setdefault(types, _load_loop(self.name, types, self.constants))
        grain_size = 1 + _MIN_THREAD_NUMEL // max(1, task_numel)
        _get_parallel_for()(0, task_count, grain_size, self._code[types].address, struct.pack(f"{len(words)}Q", *words))


def split_into_chunks(row_count: int) -> tuple[int, int]:
    """Return the number of chunks, each with a separate partial sum, and the number of rows in a chunk.

    The split does not depend on the number of threads, so neither does the rounding of the sum.
    """
    chunk_rows = max(_MIN_CHUNK_ROWS, math.ceil(row_count / _MAX_CHUNK_COUNT))
    return math.ceil(row_count / chunk_rows), chunk_rows


def create_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_get_host_cpu(), opt=3, jit=True)


@cache
def _get_host_cpu() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _get_parallel_for() -> Callable[..., int]:
    """Return `at::parallel_for` from torch's stable C interface. ctypes releases the GIL during the call."""
    function = load_torch_library().torch_parallel_for
    function.argtypes = ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p
    return function


@cache
def _hash_toolchain() -> str:
    """Return a digest of all that machine code depends on, apart from the loop's arguments."""
    package = Path(__file__).parent
    sources = [path.read_bytes() for path in sorted([*package.glob("*.py"), *package.parent.glob("codegen/*.py")])]
    versions = importlib.metadata.version("numba"), llvm.llvm_version_info, llvm.get_process_triple()
    return hashlib.sha256(repr((sources, versions, _get_host_cpu())).encode()).hexdigest()


@cache
def _load_loop(name: str, types: tuple[ArgumentType, ...], constants: tuple[Program | int, ...]) -> _LoadedCode:
    try:
        _get_parallel_for()
        digest = hashlib.sha256(repr((_hash_toolchain(), name, types, constants)).encode()).hexdigest()
        path = get_cache_directory() / "kernels" / f"{digest[:32]}.bin"
        if (object_code := _read_object_code(path)) is None:
            object_code = importlib.import_module("kanzoo.ops.cpu.compiler").compile_loop(name, types, constants)
            _write_object_code(path, object_code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
    except Exception as error:
        raise KernelBuildError(f"{type(error).__name__}: {summarize_error(error)}") from error
    return _LoadedCode(engine.get_function_address(ENTRY_SYMBOL), engine)


def _read_object_code(path: Path) -> bytes | None:
    """Return `None` if the file is missing or fails its checksum."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, object_code = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
    return object_code if hashlib.sha256(object_code).digest() == checksum else None


def _write_object_code(path: Path, object_code: bytes) -> None:
    """Write the cache file atomically. If the directory is read-only or full, the next process compiles again."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    with suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(hashlib.sha256(object_code).digest() + object_code)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
