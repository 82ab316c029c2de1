import itertools
import os
import signal
import sys
import time

import psutil
import pytest
from helpers import start_process

from kanzoo.data.prefetch import prefetch_batches

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses process groups and forked workers")


def get_process_id(_request):
    return os.getpid()


def signal_process_group(signal_number):
    os.setpgid(0, 0)
    signal.signal(signal_number, lambda *_: None)
    for _ in prefetch_batches(get_process_id, range(20), num_workers=2):
        os.killpg(0, signal_number)


@pytest.mark.slow
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_prefetch_batches_survives_a_signal_to_the_process_group(signal_name):
    process = start_process(signal_process_group, signal.Signals[signal_name])
    process.join(timeout=60)
    process.kill()
    assert process.exitcode == 0


def exit_while_prefetching(output_path, is_killed):
    global unfinished_results
    unfinished_results = prefetch_batches(get_process_id, itertools.count(), num_workers=1)
    output_path.write_text(str(next(unfinished_results)))
    if is_killed:
        os.kill(os.getpid(), signal.SIGKILL)


def is_running(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_prefetch_batches_workers_exit_with_their_parent(tmp_path, is_killed):
    process = start_process(exit_while_prefetching, tmp_path / "worker", is_killed)
    process.join(timeout=60)
    process.kill()
    assert process.exitcode == (-signal.SIGKILL if is_killed else 0)
    worker_id = int((tmp_path / "worker").read_text())
    deadline = time.monotonic() + 10
    while is_running(worker_id) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(worker_id)
