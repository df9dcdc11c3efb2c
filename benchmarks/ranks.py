"""Real processes joined over loopback, forked from a server that has done the slow imports once."""

import gc
import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
PATIENCE = 1800  # seconds; only a hang takes as long
_GRACE = 30  # for the other ranks, once one has failed


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start(ranks: int, function: Callable[..., Any], *arguments: Any) -> list[BaseProcess]:
    """Run the function on each rank, with one thread and the environment that a launcher gives."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hf_mtl.trainer", "peft", "transformers.models.bert.modeling_bert"])
    port = free_port()
    processes = [context.Process(target=_rank, args=(rank, ranks, port, function, arguments)) for rank in range(ranks)]
    for process in processes:
        process.start()
    return list(processes)


def finish(processes: Sequence[BaseProcess]) -> list[int | None]:
    """The exit statuses, with None for a process that hung."""
    deadline = time.monotonic() + PATIENCE
    try:
        while (running := [p.sentinel for p in processes if p.is_alive()]) and time.monotonic() < deadline:
            if any(process.exitcode for process in processes):
                deadline = min(deadline, time.monotonic() + _GRACE)
            wait(running, deadline - time.monotonic())
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def launch(ranks: int, function: Callable[..., Any], *arguments: Any) -> None:
    if (statuses := finish(start(ranks, function, *arguments))) != [0] * ranks:
        raise RuntimeError(f"The ranks ended with statuses {statuses}.")


def _rank(rank: int, ranks: int, port: int, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    os.environ.update(ENVIRONMENT)
    if ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    gc.freeze()  # or each `train` begins by searching all imported modules for garbage
    function(*arguments)
