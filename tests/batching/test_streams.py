import numpy as np
import pytest

from hf_mtl.batching.loader import BatchLayout, MultiTaskLoader
from hf_mtl.batching.packing import PackedBatch, TaskInputs
from hf_mtl.batching.sources import DataSource
from hf_mtl.batching.streams import TaskStream
from hf_mtl.batching.tokenizing import tokenize
from hf_mtl.tasks import Task, resolve_task
from tests import toys


def source(rows=31, seed=0):
    data = toys.sentences(rows, seed)
    tasks = [resolve_task(Task(name, text="tokens", label=name, max_length=9), data) for name in ("mood", "tags")]
    return DataSource(tokenize(data, tasks, toys.tokenizer()), tasks)


@pytest.mark.parametrize("seed", range(10))
def test_each_pass_holds_every_row_once_however_it_is_cut_or_resumed(seed):
    random = np.random.default_rng(seed)
    rows = np.arange(random.integers(5, 40)) * 3
    whole = TaskStream(rows, (seed,)).take(6 * len(rows))
    assert (np.sort(whole.reshape(6, -1)) == rows).all()
    assert len({tuple(one) for one in whole.reshape(6, -1)}) > 1
    cursor = 0
    for count in random.integers(1, 2 * len(rows), 3):
        resumed = TaskStream(rows, (seed,))
        resumed.cursor = cursor
        assert (resumed.take(count) == whole[cursor : cursor + count]).all()
        cursor = resumed.cursor


@pytest.mark.parametrize(("batch", "accumulation", "ranks"), [(6, 2, 1), (2, 2, 3), (3, 1, 4)])
def test_the_global_batch_does_not_depend_on_its_layout(batch, accumulation, ranks):
    def rows_by_task(*layout):
        feeds = [MultiTaskLoader([source()], BatchLayout(*layout, rank), seed=1) for rank in range(layout[-1])]
        steps = []
        for plan in ({"mood": 1, "tags": 2}, {"tags": 1}, {"mood": 3, "tags": 1}):
            batches = [batch for feed in feeds for micro in feed.draw(plan) for batch in micro]
            steps.append({n: sorted(np.concatenate([b.rows.index[: b.row_limits[n]] for b in batches])) for n in plan})
            assert all(len(steps[-1][name]) == 12 * draws for name, draws in plan.items())
        return steps

    assert rows_by_task(batch, accumulation, ranks) == rows_by_task(12, 1, 1)


@pytest.mark.parametrize("seed", range(10))
def test_a_pack_holds_each_row_whole_with_positions_restarting(seed):
    random = np.random.default_rng(seed)
    tables = [source(seed=seed + number).rows for number in range(3)]
    chosen = [random.integers(31, size=random.integers(1, 20)) for _ in tables]
    packed = PackedBatch([TaskInputs(table.take(index), ()) for table, index in zip(tables, chosen, strict=True)])
    assert 0 <= len(packed.input_ids) - packed.lengths.sum() < 128
    assert len(packed.input_ids) == len(packed.position_ids) == len(packed.row_ids)
    for part, (table, index) in enumerate(zip(tables, chosen, strict=True)):
        for row, number in zip(packed.rows(part), index, strict=True):
            alone = table.take(np.array([number]))
            tokens = np.flatnonzero(packed.row_ids.numpy() == row)[: len(alone.input_ids)]
            assert packed.input_ids[tokens].tolist() == alone.input_ids.tolist()
            assert {tokens[0], tokens[-1] + 1} <= set(packed.cu_seqlens.tolist())
            assert packed.token_offsets[part] <= tokens[0] <= tokens[-1] < packed.token_offsets[part + 1]
            assert packed.position_ids[tokens].tolist() == [at for length in alone.lengths for at in range(length)]
