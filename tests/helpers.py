import copy
import importlib.util
import multiprocessing
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import debug_launcher
from PIL import Image
from safetensors.torch import load_file
from scipy.interpolate import BSpline

from kanzoo.cli.main import main
from kanzoo.training.metrics import read_metrics

ROOT = Path(__file__).parent.parent
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
# Triton's interpreter has no bf16.
HALF_DTYPES = [torch.float16] if DEVICES == ["cpu"] else [torch.float16, torch.bfloat16]
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
TINY_GPT_SETTINGS = {"model.layers": 2, "model.width": 32, "model.context": 16, "train.steps": 6, "train.batch_size": 8}

# Set on import, because the first DataLoader may start the fork server before any test calls `start_process`.
multiprocessing.set_forkserver_preload(["kanzoo.cli.train", "matplotlib.figure", "torch.utils.tensorboard"])


def _evaluate_meyer(u):
    v = np.abs(u)
    t = 2 * v - 1
    taper = np.cos(np.pi / 2 * t**4 * (35 - 84 * t + 70 * t**2 - 20 * t**3))
    return np.sin(np.pi * v) * np.select([v <= 0.5, v >= 1], [1, 0], taper)


WAVELET_FORMULAS = {
    "mexican_hat": lambda u: 2 / (np.sqrt(3) * np.pi**0.25) * (u**2 - 1) * np.exp(-(u**2) / 2),
    "morlet": lambda u: np.cos(5 * u) * np.exp(-(u**2) / 2),
    "dog": lambda u: -u * np.exp(-(u**2) / 2),
    "meyer": _evaluate_meyer,
    "shannon": lambda u: np.sinc(u / np.pi),
}


def evaluate_scipy_splines(knots, degree, x, derivative=0):
    """Return `(..., functions)` B-spline values, which are zero outside each function's support."""
    elements = (BSpline.basis_element(knots[k : k + degree + 2], False) for k in range(len(knots) - degree - 1))
    return np.nan_to_num(np.stack([element(x, derivative) for element in elements], axis=-1))


def compute_relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def perturb_parameters(module, scale=0.1):
    """Add noise to every parameter, so that nothing is tested only at its initial value."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=scale)
    return module


def compute_results(layer, inputs, grad=None, call=None):
    """Return the output's gradient, and a list of the output and the gradients of the inputs and parameters."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    y = (layer if call is None else call)(*inputs)
    grad = torch.randn_like(y) if grad is None else grad.to(y)
    parameters = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    return grad, [y, *torch.autograd.grad(y, [*inputs, *parameters], grad)]


def check_against_reference(layer, shape, dtype=torch.float32, input_count=1, call=None, tolerance=None):
    """Assert that the output and all gradients match the float64 reference, and return their relative errors."""
    layer = perturb_parameters(layer).to(dtype)
    inputs = [2 * next(layer.parameters()).new_empty(shape).normal_() for _ in range(input_count)]
    grad, actual = compute_results(layer, inputs, call=call)
    reference = copy.deepcopy(layer).double()
    reference.uses_fp8 = False
    # Under vmap every backend uses the reference.
    _, expected = compute_results(reference, [tensor.double() for tensor in inputs], grad, torch.vmap(reference))
    errors = [compute_relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error < (tolerance or TOLERANCES[dtype]) for error in errors), errors
    return errors


def measure_saved_tensors(function, *inputs, apart_from=()):
    """Return the number of bytes that autograd saves for backward in `function(*inputs)`."""
    storages = {}

    def record_storage(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        function(*inputs)
    excluded = {tensor.untyped_storage().data_ptr() for tensor in apart_from}
    return sum(size for address, size in storages.items() if address not in excluded)


def format_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items() if value is not None]


def build_train_command(text, out, **settings):
    """Return the arguments of a tiny run. In `settings`, `__` stands for a dot."""
    overrides = {name.replace("__", "."): value for name, value in settings.items()}
    return ["train", "gpt", *format_flags({"data.path": text, "out": out, **TINY_GPT_SETTINGS, **overrides})]


def run_training(text, out, **settings):
    main(build_train_command(text, out, **settings))
    return list(read_metrics(out))


def capture_error(command):
    """Run a command that must fail without a traceback, and return its message."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in command])
    message = exit_info.value.code
    assert message.startswith("error: ") and "\n" not in message and len(message) < 900
    return message


def capture_output(capsys, *command):
    capsys.readouterr()
    main([str(argument) for argument in command])
    return capsys.readouterr().out


def generate_text():
    """Return synthetic text with enough structure to learn in a few dozen steps."""
    choose = random.Random(0).choice
    subjects, verbs = ["The cat", "A dog", "Zoë", "My friend"], ["sees", "likes", "follows", "paints"]
    objects, ends = ["the moon", "a café", "some birds", "12345 stars"], [" ", " ", "\n"]
    return "".join(f"{choose(subjects)} {choose(verbs)} {choose(objects)}.{choose(ends)}" for _ in range(400))


def write_images(directory, classes, count):
    """Write `count` noise images for each class, which are brighter in that class's color channel."""
    generator = np.random.default_rng(count)
    for channel, name in enumerate(classes):
        (directory / name).mkdir(parents=True)
        for index in range(count):
            pixels = generator.integers(100, size=(10, 12, 3), dtype=np.uint8)
            pixels[..., channel] += 120
            Image.fromarray(pixels).save(directory / name / f"{index}.png")


def have_equal_weights(first, second):
    first_weights, second_weights = (load_file(run / "model" / "model.safetensors") for run in (first, second))
    return first_weights.keys() == second_weights.keys() and all(
        torch.equal(weight, second_weights[name]) for name, weight in first_weights.items()
    )


def start_process(function, *arguments):
    """Start a process from the fork server, which has already imported the libraries."""
    process = multiprocessing.get_context("forkserver").Process(target=function, args=arguments)
    process.start()
    return process


def run_on_two_processes(*arguments, function=main):
    process = start_process(debug_launcher, function, arguments, 2)
    process.join(timeout=240)
    process.kill()
    assert process.exitcode == 0
