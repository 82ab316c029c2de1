"""Makes Triton compile for an H100, and analyzes the resulting machine code."""

import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

TARGET = GPUTarget("cuda", 90, 32)


class ResourceUsage(NamedTuple):
    """Usage per thread. `instruction_count` is that of the longest loop body, or of the kernel if it has no loop."""

    instruction_count: int
    register_count: int
    spilled_bytes: int


def install_mock_driver() -> None:
    """Replace Triton's driver with a mock that reports an H100. Kernels can then be compiled, but not launched."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: TARGET, get_current_device=lambda: 0, get_current_stream=lambda device: 0
        )
    )


def read_resource_usage(kernel: CompiledKernel) -> ResourceUsage:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        listing = subprocess.run([tools.nvdisasm.path, "-c", file.name], capture_output=True, text=True).stdout
    register_count, spilled_bytes = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return ResourceUsage(_count_loop_instructions(listing), register_count, spilled_bytes)


def _count_loop_instructions(listing: str) -> int:
    """Return the length of the longest loop body in a disassembly, or the total length if there is no loop."""
    label_positions: dict[str, int] = {}
    loop_lengths = []
    position = 0
    for label, instruction in re.findall(r"^(\.L_x_\d+):|^\s+/\*\w+\*/\s+(?!NOP)(\S.*);", listing, re.MULTILINE):
        if label:
            label_positions[label] = position
            continue
        position += 1
        for jump_target in re.findall(r"\.L_x_\d+", instruction):
            # A backward jump closes a loop. Every kernel ends in an instruction that jumps to itself, which is ignored.
            if jump_target in label_positions and (length := position - label_positions[jump_target]) > 1:
                loop_lengths.append(length)
    return max(loop_lengths, default=position)
