"""Exception classes, and argument checks that raise them."""

import difflib
import math
import numbers
from collections.abc import Iterable


class KanzooError(ValueError):
    """Input that kanzoo cannot use. The message names the cause and the fix; commands print it alone."""


class BasisMismatchError(KanzooError, RuntimeError):
    """A `state_dict` was saved with another basis. It is a `RuntimeError`, as torch's loading errors are."""


class KernelBuildError(Exception):
    """This machine cannot compile or load a generated kernel. The backend catches it and uses the reference."""


def create_unknown_name_error(kind: str, name: object, known: Iterable[str], max_listed_count: int = 24) -> KanzooError:
    """Return an error for a `name` that is not in `known`, which suggests the closest name and lists the choices."""
    choices = sorted(known)
    message = f"Unknown {kind} {name!r}."
    if close_matches := difflib.get_close_matches(str(name).lower(), choices, n=1):
        message += f" Did you mean {close_matches[0]!r}?"
    if choices and max_listed_count:
        remainder = f" and {len(choices) - max_listed_count} more" if len(choices) > max_listed_count else ""
        message += f" Choose from: {', '.join(choices[:max_listed_count])}{remainder}."
    return KanzooError(message)


def check_choice(kind: str, name: object, known: Iterable[str]) -> None:
    choices = list(known)
    if name not in choices:
        raise create_unknown_name_error(kind, name, choices)


def check_int(name: str, value: object, low: int = 1, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise KanzooError(f"{name} must be a whole number {bounds}, not {value!r}.")


def check_number(name: str, value: object, above: float = -math.inf, below: float = math.inf) -> None:
    """Require a real number strictly between `above` and `below`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not above < float(value) < below:
        upper = "" if below == math.inf else f" and below {below}"
        raise KanzooError(f"{name} must be a finite number above {above}{upper}, not {value!r}.")


def check_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise KanzooError(f"{name} must be from 0 to 1, not {value!r}.")


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error, truncated, for use inside a `KanzooError` message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
