import json
import random
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from datasets import ClassLabel, Dataset, Features

from hf_mtl import MultiTaskModel, MultiTaskTrainer, Task
from hf_mtl.data.reading import as_dataset
from hf_mtl.errors import UserError
from hf_mtl.tasks import BLANK, label_cells, resolve_task
from hf_mtl.tasks.votes import read_votes, tallied

from .. import toys

TEXTS = ["good cat", "bad dog", "fine horse", "the cat"]
VOTES = [{"a": "x", "b": "x", "c": "y"}, {"b": "y"}, {}, {"a": "z", "b": "y", "c": "y"}]
CAST = {(0, "a", "x"), (0, "b", "x"), (0, "c", "y"), (1, "b", "y"), (3, "a", "z"), (3, "b", "y"), (3, "c", "y")}


def table(**columns):
    return as_dataset([dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])


def read(dataset, **fields):
    task = resolve_task(Task("t", **fields), dataset)
    return task, tallied(task, dataset, training=True)


def cast(task, votes):
    names = [votes.names[source] for source in votes.sources]
    return {(int(unit), name, task.labels[k]) for unit, name, k in zip(votes.units, names, votes.labels, strict=True)}


def source_of(tmp_path, dataset, **fields):
    trainer = toys.trainer(tmp_path, [Task("t", **fields)], {"t": dataset})
    return trainer, trainer.setup.sources[0]


LAYOUTS = {
    "mappings": (table(text=TEXTS, votes=VOTES), {"votes": "votes"}),
    "json": (table(remark=TEXTS, votes=[json.dumps(v) for v in VOTES]), {"votes": " Votes"}),
    "printed": (table(text=TEXTS, votes=[repr(v | {"d": float("nan")}) for v in VOTES]), {"votes": "votes"}),
    "struct": (Dataset.from_dict({"text": TEXTS, "v": [dict.fromkeys("abc") | v for v in VOTES]}), {"votes": "v"}),
    "columns": (
        table(
            text=TEXTS,
            **{
                name: [v.get(name, blank) for v in VOTES]
                for name, blank in zip("abc", ("", None, "ABSTAIN"), strict=True)
            },
        ),
        {"votes": ["a", "b", "c"]},
    ),
    "rows": (
        as_dataset(
            [
                {"text": text, "who": name, "label": v.get(name)}
                for name in "cab"
                for text, v in zip(TEXTS, VOTES, strict=True)
            ]
        ),
        {"annotator": "who"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_votes(tmp_path, caplog, layout):
    dataset, fields = LAYOUTS[layout]
    trainer, source = source_of(tmp_path, dataset, **fields)
    [task] = trainer.tasks
    assert task.labels == ["x", "y", "z"]
    assert "never a row's best label: 'z'" in caplog.text
    assert source.rows.targets("t").tolist() == [0, 1, BLANK, 1]
    assert cast(task, source.votes["t"]) == CAST
    assert source.unlabelled


@pytest.mark.parametrize("write", [list, json.dumps, repr, lambda votes: ";".join(vote or "" for vote in votes)])
def test_a_list_names_its_sources_by_position(write):
    task, items = read(table(text=TEXTS, votes=[write([v.get(n) for n in "abc"]) for v in VOTES]), votes="votes")
    found = cast(task, read_votes(task, items, torch.zeros(4)))
    assert found == {(row, str("abc".index(name)), label) for row, name, label in CAST}


def test_a_parquet_map_and_printed_numpy_values_are_mappings(tmp_path):
    maps = pa.array([list(votes.items()) for votes in VOTES], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"text": TEXTS, "votes": maps}), tmp_path / "a.parquet")
    printed = [repr({name: np.str_(label) for name, label in votes.items()}) for votes in VOTES]
    for dataset in (as_dataset(tmp_path / "a.parquet"), table(text=TEXTS, votes=printed)):
        task, items = read(dataset, votes="votes")
        assert cast(task, read_votes(task, items, torch.zeros(4))) == CAST


def test_a_comma_beside_another_separator_is_part_of_a_vote():
    _, items = read(table(text=TEXTS[:2], votes=["Arts, Film;Sport;Arts, Film", "Arts, Film"]), votes="votes")
    assert list(items["label"]) == ["Arts, Film"] * 2


def test_neither_the_order_of_keys_nor_their_unicode_form_matters():
    def votes(*cells):
        task, items = read(table(text=TEXTS[:2], votes=cells), votes="votes")
        return read_votes(task, items, torch.zeros(2)).fingerprint()

    assert votes({"é": "x", "b": "y"}, {"é": "y"}) == votes({"b": "y", "é": "x"}, {"e\u0301": "y"})


def test_class_counts_are_not_taken_for_votes():
    counts = table(text=[f"row {n}" for n in range(30)], votes=[{"pos": n % 4, "neg": 3 - n % 4} for n in range(30)])
    with pytest.raises(UserError, match="add up to 3 in every row"):
        read(counts, votes="votes")
    assert read(counts, votes="votes", labels=[0, 1, 2, 3])[0].kind == "classification"


def test_indices_follow_the_label_columns_classes():
    dataset = Dataset.from_dict({"text": TEXTS[:2], "label": [0, 0], "votes": [[1, 1, -1], [0, -1, -1]]})
    task, items = read(dataset.cast_column("label", ClassLabel(names=["neg", "pos"])), votes="votes")
    assert label_cells(task, items) == ["pos", "neg"]


def test_the_majority_agrees_with_a_plain_count_and_ties_favour_no_class():
    rng = random.Random(0)
    votes = [{f"s{n}": rng.choice("xyz") for n in rng.sample(range(9), 2 + row % 2)} for row in range(1500)]
    texts = [f"row {row}" for row in range(1500)]
    task, items = read(table(text=texts, votes=votes), votes="votes")
    winners, lucky = label_cells(task, items), Counter()
    for given, winner in zip(votes, winners, strict=True):
        counts = Counter(given.values())
        assert counts[winner] == max(counts.values())
        lucky[winner] += max(counts.values()) == 1
    assert max(lucky.values()) < 1.25 * min(lucky.values())
    assert label_cells(*read(table(text=texts[::-1], votes=votes[::-1]), votes="votes")) == winners[::-1]


def test_tags_are_voted_on_word_by_word(tmp_path):
    tokens = [["good", "cat"], ["a", "", "dog"], ["bad"]]
    votes = [{"a": ["O", "B-x"], "b": ["O", None], "c": "B-x B-x"}, {"b": ["O", "O", "B-x"]}, None]
    trainer, source = source_of(tmp_path, table(tokens=tokens, votes=votes), votes="votes")
    assert source.rows.targets("t").tolist() == [1, 0, 1, BLANK, 0, BLANK]
    expected = {(0, "a", "O"), (0, "b", "O"), (0, "c", "B-x"), (1, "a", "B-x"), (1, "c", "B-x")}
    assert cast(trainer.tasks[0], source.votes["t"]) == expected | {(2, "b", "O"), (4, "b", "B-x")}


def test_label_sets_are_voted_on_label_by_label(tmp_path):
    votes = [{"a": ["x", "y"], "b": ["x"], "c": []}, {"a": []}, {"a": None}, {"c": ["y"]}]
    _, source = source_of(tmp_path, table(text=TEXTS, votes=votes), votes="votes")
    assert source.rows.targets("t").nan_to_num(-1).tolist() == [[1, 0], [0, 0], [-1, -1], [0, 1]]
    found = source.votes["t"]
    assert (found.units.tolist(), found.sources.tolist()) == ([0, 0, 0, 1, 3], [0, 1, 2, 0, 2])
    assert found.labels.tolist() == [[1, 1], [1, 0], [0, 0], [0, 0], [0, 1]]


def test_only_training_prefers_the_votes_to_a_label_column(caplog):
    read(table(text=TEXTS, votes=VOTES, label=["X", None, None, "y"]), votes="votes")
    assert not caplog.text
    dataset = table(text=TEXTS, votes=VOTES, label=["z"] * 4)
    task, items = read(dataset, votes="votes")
    assert label_cells(task, items) == ["x", "y", None, "y"]
    assert "rows 0, 1, 2, 3 (counting from 0): column 'label' differs from the votes" in caplog.text
    assert label_cells(task, tallied(task, dataset)) == ["z"] * 4
    assert label_cells(task, tallied(task, dataset.rename_column("label", "labels"))) == ["z"] * 4
    assert label_cells(task, tallied(task, dataset.remove_columns("label"))) == ["x", "y", None, "y"]


def test_an_annotators_later_answer_counts(caplog):
    rows = table(text=["a cat", "a  cat", "a dog"], who=[1, 1, 1], label=["x", "y", "x"])
    assert label_cells(*read(rows, annotator="who")) == ["y", "x"]
    assert "row 1 (counting from 0): an annotator answers the same input again" in caplog.text


def test_rows_that_each_hold_one_label_add_up_to_an_annotators_set():
    texts, fields = ["a cat", "a cat", "a dog"], {"annotator": "who", "kind": "multi_label"}
    assert label_cells(*read(table(text=texts, who="aaa", label="xyx"), **fields)) == [["x", "y"], ["x"]]
    assert label_cells(*read(table(text=texts, who="aaa", label=["x", "y", "x|y"]), **fields)) == [["y"], ["x", "y"]]


def test_answers_without_a_text_stay_apart():
    rows = table(text=["a cat", None, "a dog", None], who="abab", label="xxyy")
    assert label_cells(*read(rows, annotator="who")) == list("xxyy")


def test_checked_rows_may_leave_the_annotator_blank():
    task, _ = read(table(text=TEXTS, who="abab", label="xxyy"), annotator="who")
    assert label_cells(task, tallied(task, table(text=TEXTS, who=[None] * 4, label="yyxx"))) == list("yyxx")


@pytest.mark.parametrize(
    ("columns", "fields", "message"),
    [
        ({"votes": VOTES}, {"votes": "vote"}, "Did you mean 'votes'"),
        ({"votes": VOTES}, {}, "name the column as `votes`"),
        ({"votes": [{}] * 4}, {"votes": "votes"}, "no training row has a vote"),
        ({"votes": ['{"a": "x"}', '{"a": y}', "", ""]}, {"votes": "votes"}, "row 1 .* cannot be read"),
        ({"votes": [{"a": {"label": "x"}}] * 4}, {"votes": "votes"}, "row 0 .* nested"),
        ({"a": ['{"x": 0.7, "y": 0.3}'] * 4}, {"votes": ["a"]}, "row 0 .* nested"),
        ({"a": list("xyxy"), "b": list("xyxy")}, {"votes": "a,b"}, "as a list"),
        ({"a": ["x|y", "x"] * 2}, {"votes": "a", "kind": "multi_label"}, "one source's labels"),
        ({"tokens": TEXTS, "a": [["O", "B-x"]] * 4}, {"votes": "a"}, "one source's tags"),
        ({"votes": [{"a": 0.5}, {"a": 1.5}] * 2}, {"votes": "votes"}, "kind is regression"),
        ({"votes": [{"a": ["O", "B-x"]}] * 3 + [{"b": ["O"]}]}, {"votes": "votes"}, "row 3 .* 'b', there are 2 words"),
        ({"who": ["a", "", "a", "a"], "label": list("xyxy")}, {"annotator": "who"}, "row 1 .* no 'who'"),
        ({"votes": VOTES}, {"votes": "votes", "annotator": "votes"}, "Set one"),
        ({"votes": VOTES}, {"votes": "votes", "label": "votes"}, "cannot be 'votes'"),
    ],
)
def test_mistakes_are_named(columns, fields, message):
    with pytest.raises(UserError, match=message):
        read(table(text=TEXTS, **columns), **fields)


def test_memory_follows_the_votes_and_not_the_sources():
    rows = range(3000)
    dataset = table(text=[f"row {n}" for n in rows], votes=[{f"w{n}": "x", f"w{n + 1}": "xy"[n % 2]} for n in rows])
    tracemalloc.start()
    task, items = read(dataset, votes="votes")
    votes = read_votes(task, items, torch.zeros(3000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(votes.names), len(votes.units)) == (3001, 6000)
    assert peak + items.data.nbytes < 3000 * 3001


def test_the_table_is_not_copied_for_each_sources_column(monkeypatch):
    def copies(sources):
        names, made = [f"w{n}" for n in range(sources)], []
        dataset = table(text=TEXTS, **dict.fromkeys(names, "xyxy"))
        with monkeypatch.context() as patch:
            copy = Features.copy
            patch.setattr(Features, "copy", lambda self: made.append(1) or copy(self))
            select = Dataset.select_columns
            patch.setattr(Dataset, "select_columns", lambda *given: made.append(1) or select(*given))
            read(dataset, votes=names)
        return len(made)

    assert copies(30) == copies(3)


def test_a_run_resumes_only_with_the_same_votes_and_its_model_needs_none(tmp_path):
    def trainer(votes):
        data = {"t": table(text=TEXTS, votes=votes)}
        return toys.trainer(tmp_path, [Task("t", votes="votes")], data, save_strategy="steps", save_steps=2)

    first = trainer(VOTES)
    first.train()
    first.save_model()
    with pytest.raises(UserError, match="the votes of task 't'"):
        trainer([{"a": "x", "b": "x"}, *VOTES[1:]]).train(resume_from_checkpoint=True)
    plain = table(text=TEXTS, label=["x", "y", "z", "y"])
    model = MultiTaskModel.from_pretrained(tmp_path)
    assert "eval_t_accuracy" in MultiTaskTrainer(model, toys.arguments(tmp_path / "b"), None, plain, plain).evaluate()
