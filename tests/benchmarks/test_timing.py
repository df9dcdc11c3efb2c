import pytest

from benchmarks.contenders import build
from benchmarks.timing import Schedule, Timing, median_timing, time_training, with_one_warmup_step


def test_speed_is_a_ratio_of_sums_over_the_common_steps():
    assert Timing([1, 3, 100], 0).speed_against(Timing([5, 7], 0)) == 3


def test_medians_are_taken_step_by_step_and_a_cut_round_has_no_whole_time():
    rounds = [Timing([1, 9, 4], 10, 2, 20), Timing([3, 5], 30, 4), Timing([2, 6, 4], 20, 9, 21)]
    assert median_timing(rounds) == Timing([2, 6], 20, 4, None)


def test_a_shorter_warm_up_keeps_the_timed_rows(moods):
    workload, schedule = with_one_warmup_step(moods, Schedule(3, 1))
    assert (workload.steps, schedule) == (2, Schedule(1, 1))
    assert [task.rows[3:] for task in workload.tasks] == [task.rows[9:] for task in moods.tasks]


@pytest.mark.parametrize(
    ("schedule", "slow", "timed", "whole"),
    [(Schedule(1, 3, 1e9), False, 3, True), (Schedule(1, 3, 0), False, 2, False), (Schedule(3, 1), True, 1, False)],
)
def test_only_a_complete_run_has_a_whole_time(moods, schedule, slow, timed, whole):
    timing = time_training(build, "stock", moods, schedule, slow=slow)
    assert (len(timing.seconds), timing.train_seconds is not None) == (timed, whole)
