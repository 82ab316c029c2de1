"""The time of a layer's first forward and backward pass in a new process, which includes building its kernels."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from torch import nn

import kanzoo
from benchmarks.timing import Row, create_training_step, measure_median_milliseconds

_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "KANLinear(256, 256)": lambda: kanzoo.KANLinear(256, 256),
    "KANLinear(256, 64)": lambda: kanzoo.KANLinear(256, 64),
    "KANLinear(256, 256), chebyshev": lambda: kanzoo.KANLinear(256, 256, basis="chebyshev"),
    "KANLinear(256, 64), uneven_bspline": lambda: kanzoo.KANLinear(256, 64, basis="uneven_bspline"),
    "KANActivation(256)": lambda: kanzoo.KANActivation(256),
    "WavKANLinear(256, 64)": lambda: kanzoo.WavKANLinear(256, 64),
}
_INPUT_SHAPE = (256, 256)


def time_first_calls(quick: bool) -> Iterator[Row]:
    """Time the first forward and backward pass in a new process, in seconds, with a cold and a warm kernel cache."""
    for name in list(_LAYERS)[: 1 if quick else None]:
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | dict.fromkeys(("KANZOO_CACHE", "TRITON_CACHE_DIR"), cache_directory)
            command = [sys.executable, "-m", __name__, name]
            run_process = partial(subprocess.check_output, command, env=environment, cwd=Path(__file__).parent.parent)
            cold_seconds = float(run_process())
            warm_seconds = float(run_process())
        yield {"layer": name, "cold cache": f"{cold_seconds:.2f}", "warm cache": f"{warm_seconds:.2f}"}


def _time_first_call(name: str) -> float:
    # torch's initialization, such as creating the CUDA context and loading cuBLAS, is not counted.
    measure_median_milliseconds({"nn.Linear": create_training_step(nn.Linear(256, 256), _INPUT_SHAPE)}, quick=True)
    step = create_training_step(_LAYERS[name](), _INPUT_SHAPE)
    start_time = time.perf_counter()
    step()
    return time.perf_counter() - start_time


if __name__ == "__main__":
    print(_time_first_call(sys.argv[1]))
