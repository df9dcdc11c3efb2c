"""What the program and the trainer share in keeping the console short."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

lazy from transformers.utils import logging as transformers_logging


class ConsoleHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """A handler that this package has added, as opposed to one of the user's."""


@contextmanager
def without_load_reports() -> Iterator[None]:
    """Hide transformers' bars and reports about loading weights. The `Trainer`'s own bar stays."""

    def is_shown(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    loader, had_bars = logging.getLogger("transformers.modeling_utils"), transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    loader.addFilter(is_shown)
    try:
        yield
    finally:
        loader.removeFilter(is_shown)
        if had_bars:
            transformers_logging.enable_progress_bar()
