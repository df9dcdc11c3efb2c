import subprocess
import sys
from pathlib import Path


def test_the_real_client_against_a_stand_in(tmp_path):
    command = [sys.executable, "-m", "tests.hub", "--basetemp", str(tmp_path), "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
