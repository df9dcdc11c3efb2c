"""Run jobs in processes of their own that take short turns, so that a slow spell of the machine falls on all."""

import multiprocessing
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

from .device import now

_SETTLING = 0.02  # seconds for the last job's threads to stop spinning
_referee: Connection | None = None
_waited = 0.0


def own_time() -> float:
    """A clock that stands still while it is another job's turn."""
    return now() - _waited


def pass_turn() -> None:
    global _waited
    if _referee is not None:
        start = now()
        _referee.send(())
        _referee.recv()
        _waited += now() - start


def _play(job: Callable[[], Any], referee: Connection) -> None:
    global _referee
    _referee = referee
    referee.recv()
    referee.send((job(),))


def in_turns[Result](jobs: Mapping[str, Callable[[], Result]]) -> dict[str, Result]:
    """Each job runs until it calls `pass_turn` or returns. All of them are in memory at once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.preloaded"])  # which saves seconds for each process
    players, results = {}, {}
    with ExitStack() as running:
        for name, job in jobs.items():
            line, far_end = context.Pipe()
            process = context.Process(target=_play, args=(job, far_end))
            process.start()
            far_end.close()  # or a job that fails would be waited for
            running.callback(process.kill)
            players[name] = process, line
        while len(results) < len(jobs):
            for name, (process, line) in ((name, own) for name, own in players.items() if name not in results):
                time.sleep(_SETTLING)
                line.send(None)
                if returned := line.recv():
                    [results[name]] = returned
                    process.join()
    return {name: results[name] for name in jobs}


def isolated[Result](job: Callable[[], Result]) -> Result:
    return in_turns({"": job})[""]
