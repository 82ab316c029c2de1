"""Parses a job's settings. In increasing precedence: the defaults, a resumed run, config files, flags."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace

from kanzoo.bases.registry import check_basis_name
from kanzoo.cli.parser import Parser
from kanzoo.data.paths import to_absolute_path
from kanzoo.errors import KanzooError, create_unknown_name_error, summarize_error
from kanzoo.files import get_bundled_directory
from kanzoo.layers.feedforward import check_feed_forward_kind
from kanzoo.plugins import report_missing_plugin
from kanzoo.training.checkpoint import list_checkpoints
from kanzoo.training.metrics import METRICS_FILE
from kanzoo.training.paths import Settings, resolve_stored_paths
from kanzoo.training.run_directory import CONFIG_FILE
from kanzoo.training.task import Job

# jsonargparse applies a config file at its position among the flags, where it would override earlier flags. So
# `--config` only records a name, and the files are loaded before all flags through this internal option.
_LOAD_CONFIG_FLAG = "--_load_config"


class _RecordConfigName(argparse.Action):
    """Appends the value of `--config` to the parser's `config_names`."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: object, value: object, option_string: str | None = None
    ) -> None:
        assert isinstance(parser, JobParser)
        parser.config_names.append(str(value))


class JobParser(Parser):
    """The parser of a command that runs a job.

    The command line selects the files that the other settings come from, so it is parsed twice: `parse_command_line`
    returns the flags alone, and `parse_job` applies them on top of the files.
    """

    job_name: str
    job_class: type[Job]
    config_names: list[str]

    def add_job_arguments(self, job_name: str, job_class: type[Job]) -> None:
        """Add `--config`, and a flag for each setting of `job_class`."""
        self.job_name, self.job_class = job_name, job_class
        self.config_names = []
        # jsonargparse resolves the key `config` to the first action that has it, which must be the loader.
        self.add_argument(_LOAD_CONFIG_FLAG, action="config", dest="config", help=argparse.SUPPRESS)
        self.add_argument(
            "--config",
            action=_RecordConfigName,
            default=argparse.SUPPRESS,
            help=f"A YAML file, or one of: {', '.join(list_bundled_configs(job_name))}.",
        )
        self.add_class_arguments(job_class)

    def parse_command_line(self, flags: Sequence[str]) -> Namespace:
        """Return the options that `flags` set, without reading config files."""
        # `--print_config` prints and exits, which must wait until the files are applied.
        return self.parse_args([flag for flag in flags if not flag.startswith("--print_config")])

    def parse_job(
        self, flags: Sequence[str], resumed_run: Path | None = None, reserved_options: Sequence[str] = ()
    ) -> tuple[Job, Namespace]:
        """Return the validated job and all options. Call `parse_command_line` first, which records `--config`.

        Args:
            flags: The command-line arguments.
            resumed_run: A run directory whose saved settings replace the defaults.
            reserved_options: The options that a config file must not set.
        """
        config_flags, stored_paths = self._create_config_flags(resumed_run)
        config_options = self.parse_args(config_flags)
        for name in (*reserved_options, "plugin"):
            if config_options.get(name) is not None:
                raise KanzooError(f"A config file cannot set `{name}`: give --{name} on the command line.")
        options = self.instantiate(self.parse_args(flags, config_options))
        job = self.job_class(**{section.name: options[section.name] for section in fields(self.job_class)})
        _check_no_missing_values(job)
        _check_stored_paths_exist(job, stored_paths)
        job.data.resolve_paths()
        if getattr(job.model, "pretrained", None):
            job.model.pretrained = to_absolute_path(job.model.pretrained)
        job.train.check()
        return job, options

    def _create_config_flags(self, resumed_run: Path | None) -> tuple[list[str], dict[str, str]]:
        """Return flags that load the resumed run and each `--config`, and the absolute paths that run configs hold."""
        flags: list[str] = []
        stored_paths: dict[str, str] = {}
        if resumed_run is not None:
            settings = _read_run_config(resumed_run / CONFIG_FILE)
            with report_missing_plugin(f"The run in {resumed_run}"):
                _check_names_registered(settings.get("model", {}))
            # The search is safe only with a checkpoint, whose fingerprints verify the files that it finds.
            has_checkpoint = bool(list_checkpoints(resumed_run))
            stored_paths = resolve_stored_paths(settings, resumed_run, search_ancestors=has_checkpoint)
            flags += [f"{_LOAD_CONFIG_FLAG}={resumed_run / CONFIG_FILE}", *_format_flags(stored_paths)]
            flags += get_legacy_flags(self.job_class, settings)
        for config_name in self.config_names:
            config_path = _find_config(self.job_name, config_name)
            flags.append(f"{_LOAD_CONFIG_FLAG}={config_path}")
            # Paths in a run's config.yaml are relative to the run directory, and in other files to the working one.
            if config_path.name == CONFIG_FILE and config_path.with_name(METRICS_FILE).is_file():
                paths = resolve_stored_paths(_read_run_config(config_path), config_path.parent)
                flags += _format_flags(paths)
                stored_paths |= paths
        return flags, stored_paths


def get_legacy_flags(job_class: type[Job], saved_settings: Settings) -> list[str]:
    """Return flags that keep the original behavior of a run that was saved before a setting existed."""
    if hasattr(job_class().data, "pipeline_version") and "pipeline_version" not in saved_settings.get("data", {}):
        return ["--data.pipeline_version=1"]
    return []


def list_bundled_configs(job_name: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((get_bundled_directory("configs") / job_name).glob("*.yaml"))}


def _find_config(job_name: str, config_name: str) -> Path:
    """Return the file `config_name`, or else the bundled config with that name or with that path in a checkout."""
    if Path(config_name).is_file():
        return Path(config_name)
    bundled_configs = list_bundled_configs(job_name)
    stem = config_name.removeprefix(f"configs/{job_name}/").removesuffix(".yaml")
    if stem not in bundled_configs:
        unknown_name_error = create_unknown_name_error("bundled config", stem, bundled_configs)
        raise KanzooError(f"There is no file {config_name}. {unknown_name_error}")
    return bundled_configs[stem]


def _read_run_config(path: Path) -> Settings:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise KanzooError(f"{path} is not valid YAML: {summarize_error(error)}") from error
    if not isinstance(settings, dict) or not all(isinstance(section, dict) for section in settings.values()):
        raise KanzooError(f"{path} must hold only sections of settings, such as model, data and train: restore it.")
    return settings


def _check_names_registered(model_settings: Mapping[str, Any]) -> None:
    if basis := model_settings.get("basis"):
        check_basis_name(basis)
    kinds = model_settings.get("ffn") or []
    for kind in kinds if isinstance(kinds, list) else [kinds]:
        check_feed_forward_kind(kind)


def _format_flags(values: dict[str, str]) -> list[str]:
    return [f"--{setting}={value}" for setting, value in values.items()]


def _check_no_missing_values(job: Job) -> None:
    """Raise if a setting is `None` although its default is not, as after an empty key in a YAML file."""
    for section, defaults in asdict(type(job)()).items():
        for name, default in defaults.items():
            if default is not None and getattr(getattr(job, section), name, None) is None:
                raise KanzooError(f"{section}.{name} has no value: set one, or omit it for the default {default}.")


def _check_stored_paths_exist(job: Job, stored_paths: dict[str, str]) -> None:
    for setting, path in stored_paths.items():
        if attrgetter(setting)(job) == path and not Path(path).exists():
            raise KanzooError(f"The run's {setting} is no longer at {path}: give its new location with --{setting}.")
