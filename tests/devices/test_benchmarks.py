import pytest

from benchmarks import exchange, soak
from benchmarks.workload import TaskRows, Workload
from tests import toys


def tasks(count):
    rows = [toys.sentences(24, seed).select_columns(["text", "mood"]) for seed in range(count)]
    return [TaskRows(f"task{n}", own.rename_column("mood", "label"), toys.MOODS) for n, own in enumerate(rows)]


@pytest.mark.parametrize(("method", "count", "bound"), [("sum", 4, 1), ("projection", 2, 1.5), ("mgda", 8, 4.5)])
def test_a_step_exchanges_no_more_than_its_bound(tiny_bert, method, count, bound):
    found = exchange.measure(method, Workload(tiny_bert, tasks(count), 3, 4, 32), 2)
    assert 0.25 * bound < found["bytes"] / found["plain_bytes"] <= bound


def test_a_short_soak(tiny_bert):
    found = soak.soak(tiny_bert, tasks(3), kills=2, seed=0)
    assert found["kills"] and found["identical"]
