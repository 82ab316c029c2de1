import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import settings

# Triton reads this as it is imported, and the imports below import it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from accelerate.state import AcceleratorState, GradientState
from helpers import DEVICES, generate_text, needs_triton

import kanzoo
from kanzoo.bases import registry
from kanzoo.ops import backend

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# One thread, here and in child processes: tests run in parallel, and exact comparisons need one summation order.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["KANZOO_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    kanzoo.set_backend("auto")
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="session")
def outside_data():
    if "KANZOO_TEST_DATA" not in os.environ:
        pytest.skip("KANZOO_TEST_DATA is not set")
    return Path(os.environ["KANZOO_TEST_DATA"])


@pytest.fixture(scope="session")
def story():
    return generate_text()


@pytest.fixture(scope="session")
def story_file(story, tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text(story, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def table():
    """80 rows with awkward names and values, one missing input and one missing target."""
    generator = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "price ($)": generator.uniform(500, 4000, 80).round(2),
            "=cmd": generator.choice(["north", "NA", "=SUM(A1)"], 80),
            "rate": generator.integers(1, 99, 80) / 100,
        }
    )
    table["E"] = (table["price ($)"] / 1000 + (table["=cmd"] == "NA") + table.rate**2).round(4)
    table.loc[3, "rate"] = table.loc[5, "E"] = np.nan
    return table


@pytest.fixture
def used_kernels(monkeypatch):
    """List the class of the kernels that each call resolves to, as `cpu.SplineExpansion`, or `None` for the reference.

    New tensors hold NaN, so an element that a kernel does not write is detected.
    """
    names, resolve_kernels = [], backend.resolve_kernels

    def record_kernels(request):
        kernels = resolve_kernels(request)
        if request.backend != "eager":
            names.append(kernels and f"{type(kernels).__module__.split('.')[2]}.{type(kernels).__name__}")
        return kernels

    monkeypatch.setattr(backend, "resolve_kernels", record_kernels)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield names
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[needs_triton, pytest.mark.gpu])])
def target(request):
    """Select one target's kernels and their device. Without a GPU, those for CUDA run in Triton's interpreter."""
    kanzoo.set_backend("auto" if request.param == "cpu" or "cuda" in DEVICES else "triton")
    with torch.device("cpu" if request.param == "cpu" else DEVICES[-1]):
        yield request.param


@pytest.fixture
def private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
