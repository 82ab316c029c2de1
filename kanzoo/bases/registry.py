"""Maps each name that `basis=` accepts to its class and options."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, dataclass_transform

from kanzoo.bases.contract import MAX_FUNCTION_COUNT, Basis
from kanzoo.errors import KanzooError, check_choice, check_int
from kanzoo.plugins import check_registered, is_same_definition

RATIONAL = "rational"
WAVKAN = "wavkan"

# These functions are not linear in their parameters, so they have no `Basis` and only some layers support them.
# The descriptions appear in error messages and in `kanzoo list`.
NONLINEAR_BASIS_DESCRIPTIONS = {
    RATIONAL: "A ratio of polynomials. Only for KANActivation and the shared and gated blocks (--model.ffn).",
    WAVKAN: "A wavelet with a learnable shift and scale on every edge. Only for WavKANLinear, KAN and dense blocks.",
}

_REGISTRY: dict[str, type[Basis]] = {}


@dataclass_transform(frozen_default=True, kw_only_default=True)
def register_basis[BasisClass: type[Basis]](name: str) -> Callable[[BasisClass], BasisClass]:
    """Return a class decorator that makes a `Basis` subclass available as `basis=name` in every layer and model.

    The class becomes a frozen dataclass, and its annotated fields become the options of the basis.

    Args:
        name: The name of the basis. It must not be registered to another class.

    Returns:
        A decorator that registers the class and returns it.
    """

    def register_class(cls: BasisClass) -> BasisClass:
        if not issubclass(cls, Basis):
            raise KanzooError(f"{cls.__name__} must subclass kanzoo.Basis to be registered.")
        registered_class = Basis if is_nonlinear_basis(name) else _REGISTRY.get(name, cls)
        if not is_same_definition(registered_class, cls):
            raise KanzooError(f"The basis name {name!r} is already registered. Choose another name.")
        if "__dataclass_fields__" not in vars(cls):
            dataclass(frozen=True, kw_only=True)(cls)
        _REGISTRY[name] = cls
        return cls

    return register_class


def list_bases() -> list[str]:
    """List the registered bases, which every layer and model accepts as `basis`.

    Returns:
        The sorted names. They exclude `"rational"` and `"wavkan"`, which only some layers support.
    """
    return sorted(_REGISTRY)


def is_nonlinear_basis(name: str) -> bool:
    """Return whether `name` selects functions that are not linear in their parameters, and so has no `Basis`."""
    return name in NONLINEAR_BASIS_DESCRIPTIONS


def check_basis_name(name: str) -> None:
    check_registered("basis", name, [*_REGISTRY, *NONLINEAR_BASIS_DESCRIPTIONS])


def create_basis(name: str, **options: Any) -> Basis:
    """Validate `options` and build the registered basis `name`."""
    check_basis_name(name)
    if is_nonlinear_basis(name):
        raise KanzooError(f"basis={name!r} does not work here. {NONLINEAR_BASIS_DESCRIPTIONS[name]}")
    basis = create_from_options(_REGISTRY[name], name, options)
    check_int(f"The number of {name} functions", basis.size, 1, MAX_FUNCTION_COUNT)
    return basis


def create_from_options[Instance](cls: type[Instance], basis_name: str, options: dict[str, Any]) -> Instance:
    """Instantiate the dataclass `cls`, and raise an error that names any option that is not one of its fields."""
    field_names = [field.name for field in fields(cls)]  # type: ignore[arg-type]
    for option in options:
        if not field_names:
            raise KanzooError(f"Unknown {basis_name} option {option!r}: this basis has no options.")
        check_choice(f"{basis_name} option", option, field_names)
    return cls(**{option: to_builtin_value(value) for option, value in options.items()})


def to_builtin_value(value: Any) -> Any:
    """Convert NumPy and torch values to Python values and lists to tuples, so that they can be hashed and saved."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(to_builtin_value(item) for item in value)
    return value
