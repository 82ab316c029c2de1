import os
import signal
import time
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from helpers import start_process

from kanzoo.training import signals


def run_simulated_launcher(marker_path):
    """Start a worker that receives SIGTERM, waits until this process is suspended, and is then killed."""
    os.environ["ACCELERATE_DYNAMO_BACKEND"] = "NO"
    if worker_pid := os.fork():
        os.waitpid(worker_pid, 0)
        return
    try:
        with (
            mock.patch("psutil.Process.cmdline", return_value=["python", "accelerate", "launch"]),
            mock.patch.object(signals, "_LAUNCHER_SUSPEND_DELAY_SECONDS", 0),
            signals.SignalHandler(SimpleNamespace(num_processes=1), timeout=1),
        ):
            signal.raise_signal(signal.SIGTERM)
            deadline = time.monotonic() + 10
            while psutil.Process().parent().status() != psutil.STATUS_STOPPED:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            marker_path.touch()
    finally:
        signal.raise_signal(signal.SIGKILL)


@pytest.mark.slow
def test_signal_handler_suspends_the_launcher_until_the_worker_exits(tmp_path):
    launcher = start_process(run_simulated_launcher, tmp_path / "suspended")
    launcher.join(60)
    launcher.kill()
    assert launcher.exitcode == 0 and (tmp_path / "suspended").exists()
