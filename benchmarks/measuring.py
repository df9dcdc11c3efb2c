"""Peak memory and a description of the machine."""

import platform
import re
import resource
import sys
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from .device import ON_CPU


def peak_bytes() -> int:
    """The largest resident size that this process has had, or on a GPU the most that its tensors took there."""
    if not ON_CPU:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    hardware = [
        f"{named[1] if named else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})",
        f"threads: {torch.get_num_threads()}",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
    ]
    hardware += [] if ON_CPU else [torch.cuda.get_device_name()]
    packages = [f"{name} {version(name)}" for name in ("hf_mtl", "torch", "transformers", "torchjd")]
    return f"{', '.join(hardware)}; Python {platform.python_version()}, {', '.join(packages)}"
