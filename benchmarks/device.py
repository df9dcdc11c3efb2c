"""What the benchmarks run on: the CPU, or with HF_MTL_DEVICE=cuda a GPU.

An environment variable, so that every contender's process knows.
"""

import os
import time

import torch

DEVICE = os.environ.get("HF_MTL_DEVICE", "cpu")
ON_CPU = DEVICE == "cpu"


def by_device[Value](*, cpu: Value, gpu: Value) -> Value:
    return cpu if ON_CPU else gpu


def now() -> float:
    """Seconds, once the device has done all that it was given."""
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter()
