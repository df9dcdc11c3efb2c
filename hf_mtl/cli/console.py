"""What the commands show while they work."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

lazy from transformers.utils import logging as transformers_logging


@contextmanager
def library_messages(lowest: int = logging.INFO) -> Iterator[None]:
    """Show this package's log on standard error, once per launch, and hide transformers' weight-loading chatter."""
    logger, handler = logging.getLogger("hf_mtl"), logging.StreamHandler()
    level, had_bars = logger.level, transformers_logging.is_progress_bar_enabled()
    logger.setLevel(lowest if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    handler.addFilter(_NewWarnings())
    logger.addHandler(handler)
    transformers_logging.disable_progress_bar()  # the Trainer's own bar does not depend on this switch
    loader = logging.getLogger("transformers.modeling_utils")
    loader.addFilter(_is_not_load_report)
    try:
        yield
    finally:
        loader.removeFilter(_is_not_load_report)
        logger.removeHandler(handler)
        logger.setLevel(level)
        if had_bars:
            transformers_logging.enable_progress_bar()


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


def _is_not_load_report(record: logging.LogRecord) -> bool:
    return "LOAD REPORT" not in record.getMessage()
