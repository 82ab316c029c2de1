"""Timing and table formatting, shared by the benchmark suites."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

import kanzoo

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
# The column for a torch layer whose time is the lower bound for a KAN layer's.
LOWER_BOUND_COLUMN = "floor"

_WARMUP_CALLS = 3
_SAMPLE_COUNT = 9
_SAMPLE_SECONDS = 0.03

Row = dict[str, object]
Step = Callable[[], object]


def measure_median_milliseconds(steps: Mapping[str, Step], quick: bool) -> dict[str, float]:
    """Return the median time of one call of each of `steps`.

    Their samples are interleaved, so that other load on the machine affects all equally. A sample times consecutive
    calls, which on a GPU includes any launch overhead that does not overlap with the kernels.
    """
    for step in steps.values():
        _measure_seconds(step, 1 if quick else _WARMUP_CALLS)
    call_counts = {
        name: 1 if quick else max(1, int(_SAMPLE_SECONDS / _measure_seconds(step, 1))) for name, step in steps.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 if quick else _SAMPLE_COUNT):
        for name, step in steps.items():
            samples[name].append(_measure_seconds(step, call_counts[name]))
    return {name: 1e3 * statistics.median(seconds) for name, seconds in samples.items()}


def _measure_seconds(step: Step, call_count: int) -> float:
    """Return the mean time of `call_count` consecutive calls."""
    _synchronize_device()
    start_time = time.perf_counter()
    for _ in range(call_count):
        step()
    _synchronize_device()
    return (time.perf_counter() - start_time) / call_count


def _synchronize_device() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def create_training_step(
    layer: nn.Module, shape: tuple[int, ...], compiled: bool = False, half_input: bool = False
) -> Step:
    """Return a function that runs forward, and backward to the input and all parameters.

    It runs in float32 on a CPU, and under bf16 autocast on a GPU, where `half_input` also makes the input bf16.
    """
    layer.to(DEVICE)
    x = torch.randn(shape, device=DEVICE, dtype=torch.bfloat16 if ON_GPU and half_input else None)
    if x.ndim == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    x.requires_grad_()
    forward = torch.compile(layer, dynamic=False) if compiled else layer
    leaves = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    output_grad = None

    def run_step() -> object:
        nonlocal output_grad
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            y = forward(x)
        if output_grad is None:
            output_grad = torch.randn_like(y)
        return torch.autograd.grad(y, leaves, output_grad, allow_unused=True)

    return run_step


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Select the backend `name`, and `auto` on exit."""
    kanzoo.set_backend(name)
    try:
        yield
    finally:
        kanzoo.set_backend("auto")


def format_times(times: dict[str, float], reference: str) -> Row:
    """Format each time with its ratio to `times[reference]`."""
    row: Row = {}
    for name, duration in times.items():
        text = f"{duration:.3g}" if duration < 100 else f"{duration:.0f}"
        row[name] = text if name == reference else f"{text} ({duration / times[reference]:.2f}x)"
    return row


def print_table(rows: list[Row]) -> list[str]:
    """Print `rows` as a Markdown table, and return the column names."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    body = [[str(row.get(column, "")) for column in columns] for row in rows]
    for cells in (columns, ["---"] * len(columns), *body):
        print(f"| {' | '.join(cells)} |", flush=True)
    return columns
