"""Tests every function that the code generator translates, against torch in float64."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICES

import kanzoo
from kanzoo.ops.codegen.program import LIBRARY_FUNCTIONS, TranslationError
from kanzoo.ops.codegen.symbols import Symbol, build_program
from kanzoo.ops.codegen.trace import trace_formula

pytestmark = pytest.mark.usefixtures("private_registry")


def mutate_aliases(x):
    y = x * 2
    alias, independent = y, y.clone()
    alias += 1
    alias.mul_(x)
    F.relu(independent, inplace=True)
    return y + independent


ARITHMETIC_FORMULAS = [
    lambda x: 2 - x / 3 + 1 / (x * x + 1) - (-x),
    lambda x: torch.add(x, x.square(), alpha=0.3) - torch.sub(x, 2, alpha=3) + torch.addcmul(x, x, x, value=-0.5),
    lambda x: torch.tensor(0.5) - x * torch.tensor(2.0) + x.new_tensor(0.25) / (x.abs() + 1),
    lambda x: x**3 + x**0 + (x.abs() + 1) ** -2 + (x.abs() + 1) ** 0.5 + (x * x + 1).rsqrt() + 2**x,
    lambda x: x.abs() + x.relu() + x.sign() + x.floor() + x.ceil() + x.detach(),
    lambda x: x.clamp(-1.5, 2.5) + x.clamp(min=0.5) + x.clamp_max(1.5) + torch.clamp(x, -x.abs() / 2 - 1.1),
    lambda x: torch.maximum(x, 2 * x) + torch.min(x, x * x) + torch.lerp(x, x * x, 0.3),
    lambda x: torch.where((x > 0) & ~(x >= 2) | (x == -1), x * x, 3) + x.where(x != 1, -x) + x.masked_fill(x <= 0, 2),
    lambda x: ((x < 0) + (x < 1)).to(x.dtype) + (x > 1) * x + (x > 0).type_as(x) + x.isnan().to(x),
    lambda x: torch.ones_like(x) + torch.zeros_like(x) + torch.full_like(x, 1.5),
    lambda x: x.exp() + torch.exp2(x) + (x.abs() + 1).log() + (x * x + 2).log2() + (x * x + 2).log10(),
    lambda x: x.sin() + (3 * x).cos() + x.tanh() + x.sigmoid() + x.erf(),
    lambda x: F.silu(x) + F.gelu(x) + F.gelu(x, approximate="tanh") + F.leaky_relu(x, 0.2) + F.softsign(x),
    mutate_aliases,
]
LIBRARY_FORMULAS = [
    # The offset moves the inputs into the domain of `acosh`.
    *(lambda x, name=name: getattr(torch, name)(x / 8 + (2 if name == "acosh" else 0)) for name in LIBRARY_FUNCTIONS),
    lambda x: F.softplus(x, 2, 5) + F.mish(x) + F.elu(x) + (x.abs() + 1) ** 1.3 + x.arctan(),
]


def evaluate_on_kernels(formulas, x):
    """Return each formula's values and derivatives, from an activation that selects one formula for each channel."""
    members = {"size": len(formulas), "functions": lambda self, x: [formula(x) for formula in formulas]}
    kanzoo.register_basis("formulas")(type("Formulas", (kanzoo.Basis,), members))
    layer = kanzoo.KANActivation(len(formulas), basis="formulas", init="identity", dtype=x.dtype)
    layer.coefficients.data = torch.eye(len(formulas) + 1, dtype=x.dtype)[:, 1:]
    inputs = x[:, None].repeat(1, len(formulas)).requires_grad_()
    y = layer(inputs)
    return y.detach().double(), torch.autograd.grad(y.sum(), inputs)[0].double()


def evaluate_on_torch(formulas, x):
    inputs = x.double()[:, None].repeat(1, len(formulas)).requires_grad_()
    y = torch.stack([formula(column) for formula, column in zip(formulas, inputs.unbind(1), strict=True)], dim=1)
    return y.detach(), torch.autograd.grad(y.sum(), inputs)[0]


@pytest.mark.slow
@pytest.mark.parametrize("formulas", [ARITHMETIC_FORMULAS, LIBRARY_FORMULAS], ids=["arithmetic", "library"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-6), (torch.float64, 1e-13)])
def test_values_and_derivatives_match_torch(target, used_kernels, formulas, dtype, tolerance):
    if target == "cuda" and (dtype == torch.float64 or (formulas is LIBRARY_FORMULAS and "cuda" not in DEVICES)):
        pytest.skip("the Triton kernels have no float64, and Triton's interpreter has no libdevice")
    # The formulas are not differentiable at some of the integers.
    x = torch.cat([torch.rand(50) * 8 - 4, torch.arange(-3.0, 4)]).to(dtype)
    actual, expected = evaluate_on_kernels(formulas, x), evaluate_on_torch(formulas, x)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert set(used_kernels) == {f"{target}.FormulaChannelwise"}


@pytest.mark.parametrize(("dtype", "max_exponent"), [(torch.float32, 86), (torch.float64, 707)])
@pytest.mark.parametrize("function", [torch.exp, torch.sigmoid, torch.tanh])
def test_cpu_exponentials_keep_their_relative_precision(function, dtype, max_exponent):
    magnitudes = torch.cat([torch.logspace(-20, 0, 500), torch.linspace(1, max_exponent, 5000)])
    x = torch.cat([magnitudes, -magnitudes]).to(dtype)
    actual, expected = evaluate_on_kernels([function], x)[0], evaluate_on_torch([function], x)[0]
    torch.testing.assert_close(actual, expected, rtol=4 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("function", [torch.exp, torch.sigmoid, torch.tanh, torch.erf, torch.sin])
def test_elementary_functions_handle_extreme_inputs(target, function):
    x = torch.tensor([88.5, 89, 200, 1e7, torch.nan, 0])
    x = torch.cat([x, -x])
    torch.testing.assert_close(evaluate_on_kernels([function], x)[0][:, 0].float(), function(x), equal_nan=True)


def test_cpu_division_is_exact_at_multiples_of_the_divisor():
    x = 49 * torch.arange(1.0, 9, dtype=torch.float64)
    assert evaluate_on_kernels([lambda x: (x / 49).floor()], x)[0][:, 0].tolist() == list(range(1, 9))


def test_repeated_subexpression_is_one_instruction():
    inputs = Symbol.create_inputs(1)
    outputs = trace_formula(lambda x: [x.sin() + x.sin(), (x.cos(), x.sin())[1]], inputs, torch.float32)
    assert [instruction.opcode for instruction in build_program(outputs).instructions] == ["input", "sin", "add"]


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x if x > 0 else -x,
        lambda x: x.half(),
        lambda x: x.sum(),
        lambda x: x.max(0),
        lambda x: x * torch.ones(2),
        lambda x: x * torch.ones((), requires_grad=True),
        lambda x: torch.div(x, 2, rounding_mode="floor"),
        lambda x: torch.sin(x, out=x),
        lambda x: torch.zeros(()).add_(x),
        lambda x: x**x,
    ],
)
def test_unsupported_operation_raises_translation_error(formula):
    with pytest.raises(TranslationError):
        trace_formula(lambda x: [formula(x)], Symbol.create_inputs(1), torch.float32)
