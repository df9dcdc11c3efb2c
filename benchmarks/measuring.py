"""Fresh processes, peak memory and a description of the machine."""

import multiprocessing
import platform
import re
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

Result = TypeVar("Result")


def in_fresh_process(function: Callable[..., Result], *arguments: Any, preload: str) -> Result:
    """The process is forked from one that has only imported the module `preload`, which saves seconds each time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([preload])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes() -> int:
    """The largest resident size that this process has had."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    hardware = [
        f"{named[1] if named else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})",
        f"threads: {torch.get_num_threads()}",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
    ]
    packages = [f"{name} {version(name)}" for name in ("hf_mtl", "torch", "transformers", "torchjd")]
    return f"{', '.join(hardware)}; Python {platform.python_version()}, {', '.join(packages)}"
