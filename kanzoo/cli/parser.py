"""The argument parser of every command, and the checks of output paths."""

import argparse
import re
from pathlib import Path
from typing import Any, NoReturn

import jsonargparse

from kanzoo.errors import KanzooError, check_choice, create_unknown_name_error
from kanzoo.files import check_writable

MODEL_HELP = "A bundled model (see `kanzoo list models`), a model directory, a run directory or a Hub id."
MAX_SEED = 2**32 - 1
PLUGIN_HELP = "A .py file or a module that registers bases or feed-forward kinds. It may be repeated."

_MAX_ERROR_LENGTH = 600
# jsonargparse's messages for an unknown flag, and for an unknown key in a config file.
_UNKNOWN_OPTION_PATTERN = re.compile(
    r"unrecognized arguments:.*? --([\w.-]+)"
    r"|Group '(.+?)' does not accept option '(.+?)'|Option '(.+?)' is not accepted"
)


def split_plugin_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the value of each `--plugin`, and the other arguments, whose parser may depend on the plugins."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--plugin", action="append", default=[])
    try:
        options, other_arguments = parser.parse_known_args(arguments)
    except argparse.ArgumentError:
        raise KanzooError("--plugin needs a value: a .py file or a module name.") from None
    return options.plugin, other_arguments


class Parser(jsonargparse.ArgumentParser):
    """A parser that raises `KanzooError` with a one-line message, and suggests an option for an unknown one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Only for the help: `split_plugin_arguments` removes this option before a command parses its arguments.
        self.add_argument("--plugin", default=argparse.SUPPRESS, metavar="FILE_OR_MODULE", help=PLUGIN_HELP)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if match := _UNKNOWN_OPTION_PATTERN.match(message):
            raise self._create_unknown_option_error(".".join(filter(None, match.groups())))
        raise KanzooError(f"{' '.join(message.split())[:_MAX_ERROR_LENGTH]}. See `{self.prog} --help`.")

    def _create_unknown_option_error(self, unknown_option: str) -> KanzooError:
        help_texts = {
            flag.removeprefix("--"): action.help or ""
            for flag, action in self._option_string_actions.items()
            if flag.startswith("--") and action.help != argparse.SUPPRESS
        }
        if suggestion := _find_option_by_term(unknown_option, help_texts):
            return KanzooError(f"Unknown option {unknown_option!r}. Did you mean {suggestion!r}?")
        spelling_error = create_unknown_name_error("option", unknown_option, help_texts, 0)
        return KanzooError(f"{spelling_error} See `{self.prog} --help`.")


def _find_option_by_term(unknown_option: str, help_texts: dict[str, str]) -> str | None:
    """Return the option that `unknown_option` names without its section, or by a standard term.

    `steps` leads to `train.steps`, and `train.lr` or `lr` to the option whose help text contains "`lr`". Hyphens
    count as underscores. Among several matches, one in the section of `unknown_option` is preferred.
    """
    normalized_option = unknown_option.replace("-", "_")
    section, _, term = normalized_option.rpartition(".")
    matches = [option for option in help_texts if f".{option}".endswith(f".{normalized_option}")]
    if not matches:
        matches = [option for option, help_text in help_texts.items() if f"`{term}`" in help_text]
    section_matches = [option for option in matches if option.startswith(f"{section}.")]
    return next(iter(section_matches or matches), None)


def check_new_file(option: str, path: Path, *suffixes: str) -> None:
    """Raise unless `path`, the value of the flag `option`, has one of `suffixes` and can be created."""
    check_choice(f"file extension for {option}", path.suffix.lower(), suffixes)
    if path.exists() or not path.parent.is_dir():
        raise KanzooError(f"{option} must name a new file in an existing directory, which {path} is not.")
    check_writable(option, path)


def check_new_image_file(option: str, path: Path) -> None:
    check_new_file(option, path, ".png", ".pdf", ".svg")


def check_new_directory(option: str, path: Path) -> None:
    """Raise unless `path` is writable, and is either absent or an empty directory other than the working one."""
    if path.exists() and (not path.is_dir() or any(path.iterdir()) or path.resolve() == Path.cwd()):
        raise KanzooError(f"{path} already exists and will not be overwritten: give {option} a new directory.")
    check_writable(option, path)
