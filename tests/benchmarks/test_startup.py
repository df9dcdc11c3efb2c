import sys

import pytest

from benchmarks.startup import time_command


@pytest.mark.parametrize("program", ["raise SystemExit('done')", "print('other')"])
def test_a_command_that_ends_otherwise_is_not_timed(program):
    with pytest.raises(RuntimeError, match="ended with status"):
        time_command([sys.executable, "-c", program], status=0, says="done")
