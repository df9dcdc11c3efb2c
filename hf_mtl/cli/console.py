"""What the commands show while they work."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ..reporting.console import ConsoleHandler, without_load_reports


@contextmanager
def library_messages(lowest: int = logging.INFO) -> Iterator[None]:
    """Show this package's log on standard error, once per launch, and hide transformers' weight-loading chatter."""
    logger, handler = logging.getLogger("hf_mtl"), ConsoleHandler()
    level = logger.level
    logger.setLevel(lowest if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    handler.addFilter(_NewWarnings())
    handler.addFilter(lambda record: record.name != "hf_mtl.baselines")  # the closing table says it
    logger.addHandler(handler)
    try:
        with without_load_reports():
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def trial_messages() -> Iterator[None]:
    """For commands that train many times: warnings, and one line for each run."""
    logger = logging.getLogger("hf_mtl.trials")
    with library_messages(logging.WARNING):
        logger.setLevel(logging.INFO)
        try:
            yield
        finally:
            logger.setLevel(logging.NOTSET)


class _NewWarnings(logging.Filter):
    """A recipe and its trainer both check the data, and one telling is enough."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        repeated = record.levelno == logging.WARNING and record.getMessage() in self._shown
        self._shown.add(record.getMessage())
        return not repeated
