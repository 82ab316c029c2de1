"""A run's output directory, which is new or resumed, is never overwritten, and is locked while the run writes."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from kanzoo.errors import KanzooError
from kanzoo.files import check_writable, write_atomically, write_directory_atomically
from kanzoo.training.checkpoint import list_checkpoints
from kanzoo.training.metrics import METRICS_FILE
from kanzoo.training.paths import Settings, make_paths_relative

CONFIG_FILE = "config.yaml"
_LOCK_FILE = ".lock"
# The files that a run can leave if it is killed before it writes its config. They do not make a directory nonempty.
_STARTUP_FILES = {_LOCK_FILE, f".{CONFIG_FILE}.partial"}


def lock_directory(directory: Path, enabled: bool = True) -> AbstractContextManager[object]:
    """Create `directory` and acquire its lock, if `enabled`. Raise if another run holds the lock."""
    if not enabled:
        return nullcontext()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(directory / _LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise KanzooError(f"Another run is writing to {directory}: stop it, or give another --out.") from None


@dataclass(frozen=True)
class RunDirectory:
    """Where a run writes, and what it resumes from.

    Attributes:
        path: The output directory.
        resume: The directory of the run to continue, which may equal `path`, or `None`.
        settings: The job's settings, with absolute paths.
        has_generated_name: Whether the name of `path` was generated from the current time.
    """

    path: Path
    resume: Path | None
    settings: Settings
    has_generated_name: bool = False

    def check_available(self) -> None:
        """Raise unless `path` is writable, and is missing, empty or the resumed run."""
        check_writable("--out", self.path.parent if self.path.is_file() else self.path)
        if self.resume == self.path or not self.path.exists():
            return
        if not self.path.is_dir() or {entry.name for entry in self.path.iterdir()} - _STARTUP_FILES:
            advice = "give another --out"
            if (self.path / CONFIG_FILE).is_file():
                advice += f", or continue that run with --resume {self.path}"
            raise KanzooError(f"{self.path} already exists and will not be overwritten: {advice}.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        with lock_directory(self.path):
            self.check_available()
            yield

    def initialize(self) -> None:
        """Write config.yaml, after copying the latest checkpoint and the metrics of a run resumed from elsewhere.

        Call it only when the run is known to start, so that a rejected resume changes no file.
        """
        if self.resume is not None and self.resume != self.path and (checkpoints := list_checkpoints(self.resume)):
            with write_directory_atomically(self.path / checkpoints[-1].relative_to(self.resume)) as destination:
                shutil.copytree(checkpoints[-1], destination, dirs_exist_ok=True)
            if (self.resume / METRICS_FILE).is_file():
                write_atomically(self.path / METRICS_FILE, (self.resume / METRICS_FILE).read_bytes())
        stored_settings = make_paths_relative(self.settings, self.path)
        write_atomically(self.path / CONFIG_FILE, yaml.safe_dump(stored_settings, sort_keys=False))
