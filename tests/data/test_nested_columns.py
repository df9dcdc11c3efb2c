import json

import numpy as np
import pandas as pd
import pytest

from hf_mtl import Task, UserError
from hf_mtl.batching.tokenizing import input_cells
from hf_mtl.data.reading import as_dataset, read_batches, read_table
from hf_mtl.data.row_numbers import select_rows
from hf_mtl.tasks import label_cells, resolve_task
from hf_mtl.tasks.cells import as_nested


def call(**arguments):
    return [{"role": "user", "content": "é"}, {"role": "assistant", "tool_calls": [{"arguments": arguments}]}]


CHATS = [call(town="Oakby", days=2), call(days=0.3, town=None), call(length=[10**30, "x"]), None, call()]
ROWS = [{"messages": chat} for chat in CHATS]


@pytest.fixture
def write(tmp_path):
    def write_lines(rows):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / "a.jsonl"

    return write_lines


@pytest.mark.parametrize("form", ["file", "list", "frame"])
def test_each_row_keeps_its_own_keys_their_order_and_their_types(write, form):
    dataset = as_dataset({"file": write, "list": list, "frame": pd.DataFrame}[form](ROWS))
    task = Task("t", kind="causal_lm", text="messages", label="messages")
    for cells in (
        list(dataset["messages"]),
        select_rows(dataset, np.arange(5))[:]["messages"],
        list(map(as_nested, label_cells(task, dataset))),
        list(map(as_nested, input_cells(task, dataset)[0])),
    ):
        assert json.dumps(cells) == json.dumps(CHATS)


def test_batches_for_predict_hold_the_values_as_written(write):
    assert json.dumps(list(read_batches(write(ROWS)))) == json.dumps([{"messages": CHATS}])


def test_a_frame_may_hold_arrays_and_gaps():
    frame = pd.DataFrame({"votes": [np.array([{"a": np.int64(1)}, {"b": np.array([2])}]), np.nan, ""]})
    assert list(as_dataset(frame)["votes"]) == [[{"a": 1}, {"b": [2]}], None, None]


def test_sparse_votes_take_the_room_of_their_text(write):
    rows = [{"text": f"row {n}", "label": n % 2, "votes": {f"w{n}": "pos", f"w{n + 1}": "neg"}} for n in range(2000)]
    path = write(rows)
    dataset = read_table(path)
    assert dataset.data.nbytes < path.stat().st_size
    assert dataset[1999] == rows[1999]
    assert resolve_task(Task("t"), dataset).labels == ["0", "1"]


@pytest.mark.parametrize(("opening", "closing"), [('{"a": ', "}"), ("[", "]")])
@pytest.mark.parametrize("gap", ["", "\n"])
def test_deep_nesting_is_read_up_to_the_limit(tmp_path, opening, closing, gap):
    def read(depth):
        cell = f"{opening * depth}1{closing * depth}"
        (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n{{"text": "b",{gap}"deep": {cell}}}\n')
        return json.dumps(read_table(tmp_path / "a.jsonl")[1]["deep"]) == cell

    assert read(100)
    with pytest.raises(UserError, match="line 2: a value is nested too deeply"):
        read(900)


def test_a_text_among_objects_is_refused(write):
    with pytest.raises(UserError, match=r"line 2\): column 'label' cannot hold 'b'"):
        read_table(write([{"label": {"a": "x"}}, {"label": "b"}]))


def test_a_nested_label_far_down_is_refused(write):
    rows = [{"text": "a", "label": ["x", "y"]}] * 1200 + [{"text": "b", "label": [{"name": "x"}]}]
    with pytest.raises(UserError, match=r"line 1201\): the label is a nested value"):
        resolve_task(Task("t"), read_table(write(rows)))


@pytest.mark.parametrize("cell", [[{"from": "human", "value": "Hi"}], {"en": "Hi", "de": "Hallo"}])
def test_objects_that_are_no_chat_are_not_learned_as_text(cell):
    with pytest.raises(UserError, match=r"column 'turns', row 0 .* holds objects"):
        resolve_task(Task("t", kind="causal_lm", text="turns"), as_dataset([{"turns": cell}]))
