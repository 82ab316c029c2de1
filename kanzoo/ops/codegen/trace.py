"""Runs a torch formula on proxy tensors that record its operations.

No tensor is created and no global state changes, so tracing is safe in any thread, grad mode or dispatch mode.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kanzoo.ops.codegen.program import TranslationError
from kanzoo.ops.codegen.symbols import Symbol
from kanzoo.ops.codegen.torch_functions import FUNCTIONS

_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "and", "or")
_OTHER_OPERATORS = ("neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne")


class TracedTensor:
    """A proxy for a tensor of any shape. An in-place operation rebinds `symbol`, so aliases see the change."""

    device = torch.device("cpu")

    def __init__(self, symbol: Symbol, float_dtype: torch.dtype) -> None:
        self.symbol, self.float_dtype = symbol, float_dtype

    @property
    def dtype(self) -> torch.dtype:
        return torch.bool if self.symbol.is_boolean else self.float_dtype

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> "TracedTensor":
        return _call_function(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., "TracedTensor"]:
        if name.removesuffix("_") not in FUNCTIONS:
            raise AttributeError(f"Tensor.{name} is not supported")
        return partial(_call_function, name, self)

    def __bool__(self) -> bool:
        return bool(self.symbol)

    def where(self, condition: "TracedTensor", other: Any) -> "TracedTensor":
        return _call_function("where", condition, self, other)

    def to(self, dtype: "torch.dtype | TracedTensor") -> "TracedTensor":
        dtype = dtype.dtype if isinstance(dtype, TracedTensor) else dtype
        if dtype != self.float_dtype:
            raise TranslationError(f"a cast from {self.float_dtype} to {dtype} is not supported")
        return TracedTensor(self.symbol.to_number(), dtype) if self.symbol.is_boolean else self

    type_as = to

    def float(self) -> "TracedTensor":
        return self.to(torch.float32)

    def new_tensor(self, data: Any) -> Tensor:
        return torch.tensor(data, dtype=self.dtype, device=self.device)


def trace_formula(formula: Callable[..., Sequence[Any]], inputs: Sequence[Symbol], dtype: torch.dtype) -> list[Symbol]:
    """Return the symbols of `formula(*inputs)`, where the inputs represent tensors of `dtype`."""
    try:
        return [output.symbol for output in formula(*(TracedTensor(symbol, dtype) for symbol in inputs))]
    except TranslationError:
        raise
    except Exception as error:
        # A formula is user code and may raise anything. If it also fails on real tensors, the reference raises again.
        raise TranslationError(f"{type(error).__name__}: {error}") from error


def _call_function(name: str, *args: Any, inplace: bool = False, **kwargs: Any) -> TracedTensor:
    function_name = name.strip("_")
    if function_name not in FUNCTIONS:
        raise TranslationError(f"torch.{name} is not supported")
    traced = next(value for value in (*args, *kwargs.values()) if isinstance(value, TracedTensor))

    def unwrap_argument(value: Any) -> Any:
        if isinstance(value, Tensor):
            return traced.symbol.convert_operand(value)
        return value.symbol if isinstance(value, TracedTensor) else value

    first, *others = map(unwrap_argument, args)
    options = {option: unwrap_argument(value) for option, value in kwargs.items()}
    result = FUNCTIONS[function_name](traced.symbol.convert_operand(first), *others, **options)
    if inplace or name == f"{function_name}_":
        traced = args[0]
        if not isinstance(traced, TracedTensor):
            raise TranslationError(f"{name} writes to a constant tensor")
        traced.symbol = result
        return traced
    return TracedTensor(result, traced.float_dtype)


def _define_operators() -> None:
    for name in (*_BINARY_OPERATORS, *_OTHER_OPERATORS):
        setattr(TracedTensor, f"__{name}__", lambda *args, name=name: _call_function(name, *args))
    for name in _BINARY_OPERATORS:
        setattr(TracedTensor, f"__r{name}__", lambda right, left, name=name: _call_function(name, left, right))
        setattr(TracedTensor, f"__i{name}__", lambda *args, name=name: _call_function(f"{name}_", *args))


_define_operators()
