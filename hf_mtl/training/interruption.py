"""Put off Ctrl-C and SIGTERM until the work so far is saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    """`received` is the signal that came. Where nothing is worth saving, turn `waits` off."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.waits = True
        self._catching = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside, a signal is only noted, and ends the program as the outermost block ends. A second Ctrl-C does so
        at once."""
        if self._catching or threading.current_thread() is not threading.main_thread():  # no other may handle signals
            yield
            return
        self.received, self._catching = None, True
        previous = {number: signal.signal(number, self._note) for number in SIGNALS}
        try:
            yield
        finally:
            self._catching = False
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self.exit_if_received()

    def exit_if_received(self) -> None:
        if self.received:
            raise SystemExit(128 + self.received)

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and (self.received or not self.waits):
            raise KeyboardInterrupt
        self.received = number
        if not self.waits:
            self.exit_if_received()
        if number == signal.SIGINT:
            with suppress(OSError):  # not through `sys.stderr`, which the signal may have found busy
                os.write(2, b"\nSaving before stopping. Press Ctrl-C again to stop at once.\n")
