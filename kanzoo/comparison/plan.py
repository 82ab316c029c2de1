"""Reads, writes and checks plan.json: the settings that a resumed comparison must repeat."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TypedDict

from kanzoo.errors import KanzooError
from kanzoo.files import write_atomically
from kanzoo.training.paths import Settings, is_local_path
from kanzoo.training.task import Job

_PLAN_FILE = "plan.json"
_MAX_LISTED_SETTINGS = 5


class Plan(TypedDict):
    job: Settings
    match: str


def create_plan(job: Job, match: str) -> Plan:
    settings = {
        section: {name: _redact_path(value) for name, value in values.items()}
        for section, values in _to_json_settings(job).items()
    }
    return {"job": settings, "match": match}


def read_plan(output_directory: Path) -> Plan | None:
    """Return the plan saved in `output_directory`, or `None` if there is none."""
    path = output_directory / _PLAN_FILE
    return json.loads(path.read_text()) if path.is_file() else None


def write_plan(output_directory: Path, plan: Plan) -> None:
    write_atomically(output_directory / _PLAN_FILE, json.dumps(plan, indent=1))


def check_plan(saved_plan: Plan, job: Job, match: str, output_directory: Path) -> None:
    """Raise if `job` or `match` differs from `saved_plan`, which was read from `output_directory`."""
    settings = _to_json_settings(job)
    changed_settings = []
    # Only saved settings are compared, so that a plan from a release with fewer settings resumes.
    for section, saved_values in saved_plan["job"].items():
        for name, saved_value in saved_values.items():
            value = settings.get(section, {}).get(name)
            if saved_value not in (value, _redact_path(value)) and (section, name) != ("train", "report_to"):
                changed_settings.append(f"{section}.{name}")
    if saved_plan["match"] != match:
        changed_settings.append("match")
    if changed_settings:
        raise KanzooError(
            f"{output_directory} holds a comparison with other settings "
            f"({', '.join(changed_settings[:_MAX_LISTED_SETTINGS])}): repeat them, or give another --out."
        )


def _to_json_settings(job: Job) -> Settings:
    """Return the settings of `job` as JSON reads them back: with lists for tuples, and with string keys."""
    return json.loads(json.dumps(asdict(job)))


def _redact_path(value: object) -> object:
    """Replace a local path by a placeholder. The fingerprints in each result.json identify the data."""
    return "<local path>" if is_local_path(value) else value
