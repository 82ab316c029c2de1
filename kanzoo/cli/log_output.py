"""Prints the progress messages that kanzoo logs while a command runs."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# The other packages log diagnostics, such as why a kernel was not used, which a command does not print.
_LOGGER_NAMES = ("kanzoo.cli", "kanzoo.comparison", "kanzoo.data", "kanzoo.tasks", "kanzoo.training")


class _PrintHandler(logging.Handler):
    """Looks up its stream for each message, because a progress bar replaces `sys.stdout` while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0":
            # The standard output of `kanzoo compare` is reserved for its table of results.
            stream = sys.stderr if record.name.startswith("kanzoo.comparison") else sys.stdout
            print(record.getMessage(), file=stream, flush=True)


@contextmanager
def print_log_messages() -> Iterator[None]:
    """Print messages of level INFO and above once, from the main process."""
    handler = _PrintHandler()
    loggers = [logging.getLogger(name) for name in _LOGGER_NAMES]
    previous_settings = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        yield
    finally:
        for logger, (level, propagate) in zip(loggers, previous_settings, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate
