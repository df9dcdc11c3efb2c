"""Unlabelled rows, and trusted rows in several parts."""

import pytest
from datasets import Dataset

from hf_mtl import Task
from hf_mtl.errors import UserError
from hf_mtl.tasks import BLANK

from .. import toys


@pytest.mark.parametrize("task", toys.four_tasks(), ids=lambda task: task.name)
def test_unlabelled_rows_follow_the_training_rows_without_their_labels(tmp_path, task):
    rows = toys.sentences(12)
    other = Task("other", text=task.text, text_pair=task.text_pair, label="mood")
    given = {"unlabeled_dataset": {task.name: toys.sentences(5, 1)}}
    made = toys.trainer(tmp_path, [task, other], rows, given=given)
    source, plain = made.setup.sources
    assert (len(source.rows), source.unlabelled, plain.unlabelled) == (17, True, False)
    assert source.labelled_rows.tolist() == list(range(12))
    made.train()


def test_other_unlabelled_rows_are_another_run(tmp_path):
    def identity(seed):
        given = {"unlabeled_dataset": toys.sentences(5, seed)}
        return toys.trainer(tmp_path, toys.four_tasks()[:1], given=given).setup.identity()

    assert "the unlabelled rows" in identity(1).changes(identity(2).values)[0]


def test_unlabelled_rows_are_checked(tmp_path, caplog):
    validation = toys.sentences(6, 9)
    given = {"unlabeled_dataset": validation.select([0, 1]), "eval_dataset": validation}
    toys.trainer(tmp_path, toys.four_tasks()[:1], given=given)
    assert "2 of 6 validation rows overlap with the unlabelled data" in caplog.text
    with pytest.raises(UserError, match="`text` column"):
        toys.trainer(tmp_path, toys.four_tasks()[:1], given={"unlabeled_dataset": [{"body": "a"}]})
    with pytest.raises(UserError, match="not masked_lm"):
        toys.trainer(tmp_path, [Task("t", kind="masked_lm", text="text")], given=given)


def test_a_later_trusted_dataset_wins_whatever_its_types(tmp_path):
    first = Dataset.from_dict({"tokens": [["a", "cat"], ["a", "dog"]], "tags": [["O", "O"], ["O", None]]})
    second = [{"Tokens": "A cat", "tags": "O B-animal"}, {"Tokens": "a dog", "tags": ""}]
    made = toys.trainer(tmp_path, toys.four_tasks()[1:2], given={"trusted_dataset": [first, second]})
    assert made.setup.noisy_tasks[0].labels.trusted.tolist() == [1, BLANK, 1, 0]


def test_a_fault_names_its_own_trusted_dataset_and_row(tmp_path):
    parts = [[{"text": "a", "mood": "good"}], [{"text": "b", "mood": "bad"}, {"text": "c", "mood": "god"}]]
    with pytest.raises(UserError, match=r"^trusted dataset 2 of 2, row 1 .* 'god' is no training label"):
        toys.trainer(tmp_path, toys.four_tasks()[:1], given={"trusted_dataset": parts})
