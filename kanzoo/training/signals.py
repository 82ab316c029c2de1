"""Stops a run between two steps when any of its processes receives a stop signal."""

import os
import signal
import subprocess
import threading
import time
from datetime import timedelta
from types import FrameType
from typing import Self

import psutil
import torch
from accelerate import Accelerator
from torch import distributed

from kanzoo.training.devices import is_launched
from kanzoo.training.distributed import create_cpu_group

# Windows has no SIGUSR1.
STOP_SIGNALS = tuple(number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGUSR1"))
# `accelerate launch` sends SIGKILL to a single process 5 seconds after SIGTERM, and has no option for that timeout.
_LAUNCHER_SUSPEND_DELAY_SECONDS = 2
# One Ctrl-C can arrive twice within this time: from the terminal and from the launcher.
_DUPLICATE_SIGNAL_SECONDS = 1


class TrainingInterrupted(BaseException):
    """A stop signal ended the run. `message` is empty except on the main process."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


class SignalHandler:
    """A context in which a stop signal is recorded in `signal_number` and does not terminate the process.

    A second Ctrl-C raises `KeyboardInterrupt`.
    """

    def __init__(self, accelerator: Accelerator, timeout: float) -> None:
        self.signal_number = 0
        self.signal_time = 0.0
        self.parent_pid = os.getppid()
        self.suspend_timer = threading.Timer(_LAUNCHER_SUSPEND_DELAY_SECONDS, _suspend_launcher, [self.parent_pid])
        self.group = create_cpu_group(timedelta(seconds=timeout)) if accelerator.num_processes > 1 else None

    def __enter__(self) -> Self:
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self.previous_handlers = {number: signal.signal(number, self._record_signal) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        self.suspend_timer.cancel()
        for number, handler in self.previous_handlers.items():
            signal.signal(number, handler)

    def _record_signal(self, number: int, _: FrameType | None) -> None:
        if not self.signal_number:
            self.signal_number = number
            self.signal_time = time.monotonic()
            self.suspend_timer.start()
        elif number == signal.SIGINT and time.monotonic() - self.signal_time > _DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    def reduce_signal_number(self) -> int:
        """Return the highest signal number that any process has received, or 0. Every process must call it."""
        # A launcher that exits without forwarding a signal, as it does on SIGUSR1, also requests a stop.
        is_orphaned = is_launched() and os.getppid() != self.parent_pid
        number = torch.tensor(self.signal_number or (signal.SIGTERM if is_orphaned else 0))
        if self.group is not None:
            distributed.all_reduce(number, distributed.ReduceOp.MAX, self.group)
        return int(number)


def _suspend_launcher(parent_pid: int) -> None:
    """Suspend a single-process `accelerate launch` parent until this process exits, so that a slow save completes.

    torchrun is not suspended: it hosts the store that its workers use, and its timeout is configurable.
    """
    if os.name != "posix" or not is_launched() or distributed.is_torchelastic_launched() or os.getppid() != parent_pid:
        return
    if not any("accelerate" in argument for argument in psutil.Process(parent_pid).cmdline()[:3]):
        return
    # The write end is never closed, so `read` returns when this process exits, even by SIGKILL.
    read_descriptor, _ = os.pipe()
    script = f"kill -STOP {parent_pid}; read -r line; kill -CONT {parent_pid}"
    subprocess.Popen(["sh", "-c", script], stdin=read_descriptor, start_new_session=True)
    os.close(read_descriptor)
