import time
from functools import partial

import pytest

from benchmarks.turns import in_turns, own_time, pass_turn


def write(file, letter, turns):
    for _ in range(turns):
        with file.open("a") as opened:
            opened.write(letter)
        pass_turn()
    return turns


def test_jobs_alternate_until_each_has_ended(tmp_path):
    jobs = {letter: partial(write, tmp_path / "log", letter, turns) for letter, turns in (("a", 4), ("b", 0), ("c", 2))}
    assert list(in_turns(jobs).items()) == [("a", 4), ("b", 0), ("c", 2)]
    assert (tmp_path / "log").read_text() == "acacaa"


def uncounted():
    wall, own = time.perf_counter(), own_time()
    pass_turn()
    return -(own_time() - own) + (time.perf_counter() - wall)


def test_another_jobs_turn_is_not_counted():
    assert in_turns({"waiting": uncounted, "busy": partial(time.sleep, 0.2)})["waiting"] > 0.2


def test_a_job_that_fails_ends_the_others(tmp_path):
    with pytest.raises(EOFError):
        in_turns({"endless": partial(write, tmp_path / "log", "a", 10**9), "failing": partial(int, "x")})
