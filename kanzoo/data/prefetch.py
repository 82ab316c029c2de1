"""Prefetches batches in worker processes that ignore stop signals and exit with their parent."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.util import Finalize

import joblib
import torch
from torch.utils.data import DataLoader, Dataset

from kanzoo.errors import KanzooError

# Never forkserver: a signal to the process group would kill the server, and its workers would be reported as dead.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_STOP_SIGNALS = [member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGUSR1")]
_POLL_SECONDS = 0.1


def prefetch_batches[Request, Result](
    load: Callable[[Request], Result], requests: Iterable[Request], num_workers: int
) -> Iterator[Result]:
    """Yield `map(load, requests)`, computed ahead by `num_workers` processes, or in this process if that is 0."""
    if num_workers == 0:
        yield from map(load, requests)
        return
    context = multiprocessing.get_context(_START_METHOD)
    # At interpreter exit, multiprocessing sends SIGTERM to any remaining workers and waits for them. They ignore it.
    parent_is_exiting = context.RawValue(ctypes.c_bool, False)
    # Unlike an atexit callback, this also runs if the parent was itself started by multiprocessing.
    exit_callback = Finalize(None, setattr, (parent_is_exiting, "value", True), exitpriority=0)
    loader = DataLoader(
        _RequestDataset(load),
        batch_size=None,
        sampler=requests,
        num_workers=min(num_workers, joblib.cpu_count()),
        collate_fn=_skip_collation,
        worker_init_fn=partial(_initialize_worker, parent_is_exiting),
        multiprocessing_context=context,
        # Starting the workers must not advance the run's random number generator.
        generator=torch.Generator(),
    )
    with _block_stop_signals():
        results = iter(loader)
    for result in results:
        if isinstance(result, KanzooError):
            del results  # shuts the workers down, which the traceback would otherwise keep alive
            raise result
        yield result
    exit_callback.cancel()


@contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Block stop signals. Workers inherit the signal mask, which covers the time until `_initialize_worker` runs."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(parent_is_exiting: ctypes.c_bool, _worker_index: int) -> None:
    """Ignore stop signals, because the training process needs batches until it has saved a checkpoint."""
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent_is_exiting,), daemon=True).start()


def _exit_with_parent(parent_is_exiting: ctypes.c_bool) -> None:
    parent = multiprocessing.parent_process()
    while parent is not None and parent.is_alive() and not parent_is_exiting.value:
        time.sleep(_POLL_SECONDS)
    os._exit(0)


@dataclass
class _RequestDataset[Request, Result](Dataset):
    load: Callable[[Request], Result]

    def __getitem__(self, request: Request) -> Result | KanzooError:
        try:
            return self.load(request)
        except KanzooError as error:
            # DataLoader would add the worker's traceback to the message of a raised error.
            return error


def _skip_collation[Result](result: Result) -> Result:
    return result
