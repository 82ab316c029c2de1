"""Checks and starts Accelerate's experiment trackers: `train.report_to`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, TensorBoardTracker, get_available_trackers
from accelerate.utils import LoggerType

from kanzoo.errors import KanzooError, check_choice, summarize_error
from kanzoo.training.paths import Settings, is_local_path

_PROJECT_NAME = "kanzoo"


def check_trackers(names: Sequence[str]) -> None:
    """Raise unless each name is a tracker of Accelerate whose package is installed, or a registered tracker class."""
    missing_names = set(map(str, LoggerType)) - set(map(str, get_available_trackers()))
    for name in names:
        check_choice("train.report_to tracker", name, LOGGER_TYPE_TO_CLASS)
        if name in missing_names:
            raise KanzooError(f"train.report_to lists {name}, which is not installed: run `pip install {name}`.")


@contextmanager
def start_tracker(name: str, run_directory: Path, completed_steps: int, settings: Settings) -> Iterator[GeneralTracker]:
    """Start a tracker for the steps after `completed_steps`, and finish it on exit.

    `Accelerator.init_trackers` is not used, because its trackers finish only in `end_training`, which also destroys the
    process group, and `kanzoo compare` trains many runs in one process group.
    """
    tracker_class = LOGGER_TYPE_TO_CLASS[name]
    try:
        if name == TensorBoardTracker.name:
            # Its events go to the subdirectory `name`. The settings are in config.yaml, beside that directory.
            tracker = tracker_class(name, run_directory, purge_step=completed_steps + 1)
            tracker.start()
        else:
            directory_arguments = [str(run_directory / name)] if tracker_class.requires_logging_directory else []
            tracker = tracker_class(_PROJECT_NAME, *directory_arguments)
            tracker.start()
            tracker.store_init_configuration(_flatten_settings(settings))
    except Exception as error:
        # Each tracker's library has its own exception classes, for example for a failed login.
        raise KanzooError(
            f"The {name} tracker did not start: {summarize_error(error)} Configure it, or change --train.report_to."
        ) from error
    try:
        yield tracker
    finally:
        tracker.finish()


def _flatten_settings(settings: Settings) -> dict[str, int | float | str]:
    """Return the settings by `section.name`, as numbers and strings. Local paths are omitted."""
    return {
        f"{section}.{name}": value if isinstance(value, int | float) else str(value)
        for section, values in settings.items()
        for name, value in values.items()
        if not is_local_path(value)
    }
