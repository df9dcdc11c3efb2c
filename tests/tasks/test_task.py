import json
import random

import pytest

from hf_mtl.errors import UserError
from hf_mtl.tasks import KINDS, Task, TaskKind, check_names, task_name


class Ranking(TaskKind):
    name = "ranking"


@pytest.mark.parametrize("name", ["type", "train", "gender_bias", "café", "v1.2-b", "2024", "test"])
def test_ordinary_names_are_kept(name):
    assert Task(name).name == task_name(name) == name


@pytest.mark.parametrize("name", ["../x", "a/b", "", ".x", "a b", "eval_x", "test_x", "x" * 65, "x\n", 7])
def test_unsafe_names_are_refused(name):
    with pytest.raises(UserError, match="cannot name a task"):
        Task(name)


def test_any_file_name_gives_a_legal_task_name():
    assert task_name("avis cafe\u0301 (2)") == "avis_café_2"
    assert task_name("test_set") == "test-set"
    rng = random.Random(0)
    pieces = ["eval", "test", "_", " ", ".", "-", "/", "é", "e\u0301", "日本", "🙂", "x" * 40, "\n"]
    for _ in range(500):
        name = task_name("".join(rng.choices(pieces, k=rng.randrange(6))))
        assert task_name(Task(name).name) == name


def test_names_must_differ_by_more_than_case():
    check_names([Task("a"), Task("b")])
    with pytest.raises(UserError, match="'Topic' and 'topic'"):
        check_names([Task("Topic"), Task("topic")])


@pytest.mark.parametrize(
    "setting",
    [
        {"kind": "clasification"},
        {"role": "aux"},
        {"weight": -1},
        {"weight": float("nan")},
        {"labels": "a,b"},
        {"labels": ["a", "a"]},
        {"class_weights": "even"},
        {"class_weights": [1, -1]},
        {"batch_size": 0},
        {"max_length": 1.5},
        {"text": ["a", "b"]},
    ],
)
def test_bad_settings_are_refused_by_key(setting):
    with pytest.raises(UserError, match=f"Task 't'.*{next(iter(setting))}"):
        Task("t", **setting)


def test_json_round_trip_drops_only_objects():
    settings = {"kind": "multi_label", "labels": [0, 1.0], "role": "auxiliary", "label_format": "multi_hot"}
    task = Task("t", **settings, metric=["f1", object(), {"name": "x", "k": 2}], noise_method=object())
    loaded = Task.from_json(json.loads(json.dumps(task.to_json())))
    assert loaded == Task("t", **settings, metric=["f1", {"name": "x", "k": 2}])
    assert (loaded.labels, loaded.primary, loaded.spec) == (["0", "1"], False, KINDS["multi_label"])


def test_custom_kind_reloads_by_name_only():
    kind = Ranking()
    saved = Task("t", kind=kind).to_json()
    assert Task.from_json(saved, [kind]).spec is kind
    with pytest.raises(UserError, match=r"'ranking'.*kinds=\["):
        Task.from_json(saved)


def test_custom_kind_cannot_pass_for_a_built_in_one():
    class Focal(type(KINDS["classification"])):
        pass

    with pytest.raises(UserError, match="`name` of its own"):
        Task("t", kind=Focal())
