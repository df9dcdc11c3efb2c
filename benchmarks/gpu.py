"""Run the tests that need CUDA, then time training on it beside the peers, in bf16 and with compiled settings.

With --smoke, the timings run on tiny random models, and on the CPU if there is no GPU.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

_TESTS = ("tests/devices/test_cuda.py", "tests/devices/test_layouts.py", "-k", "cuda")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="only check that it runs")
    smoke = ["--smoke"] * parser.parse_args().smoke
    if not (smoke or torch.cuda.is_available()):
        parser.error("torch finds no CUDA device")
    root, device = Path(__file__).parents[1], {"HF_MTL_DEVICE": "cuda"} if torch.cuda.is_available() else {}
    tests = subprocess.call([sys.executable, "-m", "pytest", "-q", *_TESTS], cwd=root) if device else 0
    timings = [sys.executable, "-m", "benchmarks", *smoke, "gpu-encoder", "gpu-decoder"]
    return subprocess.call(timings, cwd=root, env=os.environ | device) or tests


if __name__ == "__main__":
    sys.exit(main())
