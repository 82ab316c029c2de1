"""Tests the Numba kernels' disk cache, and their use from threads and forked workers."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import compute_results, perturb_parameters

import kanzoo
from kanzoo.ops.cpu import launch

FIRST_CALL_SCRIPT = """
import sys, torch, kanzoo
layer, x = kanzoo.KANLinear(9, 2), torch.randn(5, 9)
torch.testing.assert_close(layer(x), torch.vmap(layer)(x))
print("numba" in sys.modules)
"""
FORKED_WORKERS_SCRIPT = """
import torch, kanzoo
torch.set_num_threads(2)
layers = [kanzoo.KANActivation(64, basis=basis).requires_grad_(False) for basis in ("bspline", "rbf")]
x = torch.randn(999, 64)
expected = layers[0](x)
# The workers reuse the first layer's kernel, and compile the second layer's.
options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
outputs = list(torch.utils.data.DataLoader(layers, collate_fn=lambda layer: layer(x), **options))
torch.testing.assert_close(outputs, [expected, expected])
"""


def run_python(code, cache_directory):
    environment = os.environ | {"KANZOO_CACHE": str(cache_directory)}
    command = [sys.executable, "-W", "error:kanzoo cannot build", "-c", code]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


@pytest.mark.slow
def test_second_process_loads_kernels_without_numba(tmp_path):
    assert [run_python(FIRST_CALL_SCRIPT, tmp_path) for _ in range(2)] == ["True", "False"]


@pytest.mark.parametrize("failure", ["truncated file", "unwritable directory"])
def test_unusable_cache_compiles_again(tmp_path, monkeypatch, failure):
    monkeypatch.setenv("KANZOO_CACHE", str(tmp_path))
    layer, x = kanzoo.KANLinear(9, 2, basis="legendre"), torch.randn(5, 9)

    def check_after_restart():
        monkeypatch.setattr("kanzoo.ops.backend._KERNELS", {})
        launch._load_loop.cache_clear()
        torch.testing.assert_close(layer(x), torch.vmap(layer)(x))

    if failure == "truncated file":
        check_after_restart()
        (path,) = (tmp_path / "kernels").iterdir()
        size = path.stat().st_size
        path.write_bytes(path.read_bytes()[:200])
        check_after_restart()
        assert path.stat().st_size > size / 2
    else:
        # Permissions do not stop root, but a file in place of the directory does.
        (tmp_path / "kernels").touch()
        check_after_restart()
        assert [path.name for path in tmp_path.iterdir()] == ["kernels"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_workers_run_and_compile_kernels(tmp_path):
    run_python(FORKED_WORKERS_SCRIPT, tmp_path)
    assert len(list((tmp_path / "kernels").iterdir())) == 2


def test_threads_compile_and_run_kernels_concurrently():
    layers = [
        perturb_parameters(kanzoo.KANLinear(40, 70, basis="jacobi", alpha=0.123 + index % 2)) for index in range(4)
    ]
    inputs, grad = [torch.randn(300, 40) for _ in layers], torch.randn(300, 70)

    def run_repeatedly(layer, x):
        return [compute_results(layer, [x], grad)[1] for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run_repeatedly, layers, inputs))
    for layer, x, actual in zip(layers, inputs, results, strict=True):
        expected = compute_results(layer, [x], grad, torch.vmap(layer))[1]
        torch.testing.assert_close(actual, [expected] * 10, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda: kanzoo.KANActivation(37),
        lambda: kanzoo.KANActivation(37, basis="rational"),
        lambda: kanzoo.KANLinear(37, 9, bias=False, grid_size=30),
        lambda: kanzoo.WavKANLinear(37, 9, bias=False),
    ],
)
def test_results_are_bitwise_equal_for_any_thread_count(create_layer):
    layer, x = perturb_parameters(create_layer()), torch.randn(1001, 37)
    grad, expected = compute_results(layer, [x])
    torch.set_num_threads(3)
    try:
        _, actual = compute_results(layer, [x], grad)
    finally:
        torch.set_num_threads(1)
    assert all(map(torch.equal, actual, expected))
