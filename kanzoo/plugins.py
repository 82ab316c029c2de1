"""Imports plugins: modules that call `register_basis` or `register_feed_forward`.

Only the user selects a plugin, with `--plugin` or by installing it. No saved model, run or config file does.
"""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import logging
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kanzoo.errors import KanzooError, create_unknown_name_error, summarize_error

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "kanzoo.plugins"
_PLUGIN_ADVICE = "pass --plugin FILE_OR_MODULE or, in Python, import the plugin first"


class UnregisteredNameError(KanzooError):
    """A basis or feed-forward kind is neither built in nor registered by a plugin."""

    description: str


def check_registered(kind: str, name: object, registered_names: Iterable[str]) -> None:
    """Raise `UnregisteredNameError` unless `name` is one of `registered_names`."""
    choices = list(registered_names)
    if name not in choices:
        unknown_name_error = create_unknown_name_error(kind, name, choices)
        error = UnregisteredNameError(f"{unknown_name_error} If a plugin registers it, {_PLUGIN_ADVICE}.")
        error.description = f"{kind} {name!r}"
        raise error


@contextmanager
def report_missing_plugin(subject: str) -> Iterator[None]:
    """Report an unregistered name that the saved files of `subject` contain as a missing plugin, not a misspelling."""
    try:
        yield
    except UnregisteredNameError as error:
        raise KanzooError(
            f"{subject} uses the {error.description}, whose plugin is not loaded: {_PLUGIN_ADVICE}."
        ) from None


def is_same_definition(first: object, second: object) -> bool:
    """Compare two classes or functions by name, because running a notebook cell again defines a new object."""
    return all(getattr(first, name, first) == getattr(second, name, second) for name in ("__module__", "__qualname__"))


def load_installed_plugins() -> None:
    """Import the module of each entry point in `ENTRY_POINT_GROUP`. One that fails is skipped with a warning."""
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            importlib.import_module(entry_point.module)
        except Exception as error:  # a plugin can raise any exception type
            logger.warning("The installed plugin %s failed to load: %s", entry_point.value, _describe_error(error))


def load_plugin(file_or_module: str) -> None:
    """Import a `.py` file, or a module that is installed or in the working directory, unless it is already imported."""
    is_module_name = all(part.isidentifier() for part in file_or_module.split("."))
    is_file = file_or_module.endswith(".py") or not is_module_name
    path = Path(file_or_module).expanduser().resolve()
    if is_file and not (path.suffix == ".py" and path.is_file()):
        raise KanzooError(f"--plugin {file_or_module!r} is neither an existing .py file nor a module name.")
    # Appended, so that the plugin can import the files beside it, and none of them shadows an installed package.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        if is_file:
            _import_file(path)
        else:
            importlib.import_module(file_or_module)
    except Exception as error:  # a plugin can raise any exception type
        if isinstance(error, ModuleNotFoundError) and f"{file_or_module}.".startswith(f"{error.name}."):
            raise KanzooError(
                f"There is no module {file_or_module!r}: install it, or give --plugin the path of a .py file."
            ) from None
        raise KanzooError(f"The plugin {file_or_module} failed to load: {_describe_error(error)}") from error


def _import_file(path: Path) -> None:
    # The digest keeps the name distinct from installed modules, and from a file of the same name elsewhere.
    unique_name = f"kanzoo_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    if path.stem.isidentifier() and path.stem not in ("__init__", "__main__"):
        importlib.invalidate_caches()
        origin = getattr(importlib.util.find_spec(path.stem), "origin", None)
        # Under its own name, the file runs only once even if other code imports it too.
        if origin is not None and Path(origin).resolve() == path:
            importlib.import_module(path.stem)
            return
    if unique_name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(unique_name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[unique_name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[unique_name]
        raise


def _describe_error(error: Exception) -> str:
    """Return the type and message of `error`, and the innermost module-level line that was executing."""
    description = f"{type(error).__name__}: {summarize_error(error)}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f"{description} ({frames[-1].filename}, line {frames[-1].lineno})" if frames else description
