"""Tests that the kernels compile for an H100. Triton's interpreter accepts code that its compiler rejects."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT, needs_triton

pytestmark = pytest.mark.slow

EVERY_OPCODE_SCRIPT = """
import torch, triton, kanzoo
from benchmarks.h100 import machine_code
from test_codegen import ARITHMETIC_FORMULAS, LIBRARY_FORMULAS, evaluate_on_kernels
machine_code.install_mock_driver()
kanzoo.ops.backend._INTERPRETS_TRITON = True
kanzoo.set_backend("triton")
run = triton.JITFunction.run
triton.JITFunction.run = lambda *arguments, **options: print(run(*arguments, **options | {"warmup": True}).name)
evaluate_on_kernels(ARITHMETIC_FORMULAS + LIBRARY_FORMULAS, torch.zeros(4))
"""


def run_without_interpreter(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(ROOT / "tests"), str(ROOT / "tests" / "ops"), os.environ.get("PYTHONPATH", "")]
    )
    command = [sys.executable, "-W", "error:kanzoo cannot build", *arguments]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


@needs_triton
def test_every_opcode_compiles():
    assert run_without_interpreter("-c", EVERY_OPCODE_SCRIPT).split() == ["_forward_kernel", "_backward_kernel"]


@needs_triton
def test_kernels_compile_within_register_and_shared_memory_limits():
    output = run_without_interpreter("-m", "benchmarks.h100")
    table = [line.split("|")[1:-1] for line in output.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in row] for row in table)
    kernels = [dict(zip(header, row, strict=True)) for row in rows]
    assert len({kernel["layer"] for kernel in kernels}) == 13
    assert all(int(kernel["shared bytes"]) <= 227 * 1024 and int(kernel["spilt bytes"]) <= 64 for kernel in kernels)
