"""`kanzoo list`: prints the names that options accept."""

import inspect
import json
from pathlib import Path

from kanzoo.bases import create_basis, list_bases
from kanzoo.bases.registry import NONLINEAR_BASIS_DESCRIPTIONS
from kanzoo.cli.job_parser import list_bundled_configs
from kanzoo.cli.parser import Parser
from kanzoo.errors import check_choice
from kanzoo.files import get_bundled_directory
from kanzoo.layers.conv_units import UNIT_KINDS
from kanzoo.layers.families import resolve_basis_options
from kanzoo.layers.feedforward import FFN_KINDS, describe_registered_kinds
from kanzoo.models.importers import SOURCES
from kanzoo.models.zoo import list_pretrained, locate
from kanzoo.tasks.registry import JOBS

_NAME_COLUMN_WIDTH = 25
_INDENT = "  "


def main(arguments: list[str]) -> None:
    sections = {
        "models": {name: _describe_model(name) for name in list_pretrained()},
        "bases": {name: _describe_basis(name) for name in [*list_bases(), *NONLINEAR_BASIS_DESCRIPTIONS]},
        "ffn": FFN_KINDS | describe_registered_kinds(),
        "units": UNIT_KINDS,
        "configs": {
            f"{job_name}/{name}": _describe_config(path)
            for job_name in JOBS
            for name, path in list_bundled_configs(job_name).items()
        },
        "launchers": {str(path): "" for path in sorted((get_bundled_directory("configs") / "launch").iterdir())},
        "importers": dict.fromkeys(SOURCES, ""),
    }
    parser = Parser(
        prog="kanzoo list",
        description="Lists the models, bases, block and unit kinds, configs, launch files and importers.",
    )
    parser.add_argument("section", nargs="?", help=f"List only this section, one of: {', '.join(sections)}.")
    selected_section = parser.parse_args(arguments).section
    if selected_section is not None:
        check_choice("section", selected_section, sections)
        sections = {selected_section: sections[selected_section]}
    for title, descriptions in sections.items():
        print(title)
        print("\n".join(_format_entry(name, description) for name, description in descriptions.items()))


def _format_entry(name: str, description: str) -> str:
    return f"{_INDENT}{name:{_NAME_COLUMN_WIDTH}}{description}".rstrip()


def _describe_config(path: Path) -> str:
    """Return the comment on the first line of the config file."""
    return path.read_text().partition("\n")[0].removeprefix("# ")


def _describe_model(name: str) -> str:
    return json.loads(Path(locate(name), "card.json").read_text())["summary"]


def _describe_basis(name: str) -> str:
    summary = NONLINEAR_BASIS_DESCRIPTIONS.get(name) or (inspect.getdoc(create_basis(name)) or "").partition("\n")[0]
    defaults = " ".join(f"{option}={json.dumps(value)}" for option, value in resolve_basis_options(name, {}).items())
    return f"{summary.replace('`', '')}\n{_INDENT}{'':{_NAME_COLUMN_WIDTH}}{defaults}"
