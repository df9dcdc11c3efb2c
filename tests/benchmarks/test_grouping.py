from benchmarks.grouping import TASKS, average_grouping


def network(tasks, validation, test):
    return {"tasks": tasks, "validation": dict.fromkeys(tasks, validation), "test": dict.fromkeys(tasks, test)}


def test_the_average_grouping_covers_every_task_and_is_assigned_on_validation():
    first, second, *_ = TASKS
    networks = [network(list(TASKS), 2, 2), network([first], 1, 8), network([second], 3, 0)]
    assert average_grouping(networks) == {"validation_total": (11 + 12) / 2, "test_total": (18 + 12) / 2}
