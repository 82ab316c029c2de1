"""Prints the resource usage of the Triton kernels on an H100. It needs no GPU, and runs no kernel."""

from benchmarks.h100 import kernels, machine_code
from benchmarks.timing import print_table

machine_code.install_mock_driver()
print(f"{kernels.analyze_kernels.__doc__}\n")
print_table(list(kernels.analyze_kernels()))
