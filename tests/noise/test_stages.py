"""What a run with trusted rows does before and after the user's schedule."""

import json

import numpy as np
import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback

from hf_mtl import Task
from hf_mtl.noise import Auto, Masking
from tests import toys

MOOD = Task("mood", text="text", label="mood")
FINISH = {"noise_method": "none", "trusted_finish": {"epochs": 2}}


class Steps(TrainerCallback):
    """Each step's stage, batches by task, Adam's count, learning rate, and the weights before and after it."""

    def __init__(self, trainer):
        self.trainer, self.stages, self.batches, self.counts, self.weights = trainer, [], [], [], []
        self.rates, self.before = [], []
        trainer.add_callback(self)

    def on_pre_optimizer_step(self, *args, model, optimizer, **kwargs):
        self.rates.append(optimizer.param_groups[0]["lr"])
        self.before.append(toys.weights(model))

    def on_step_end(self, *args, model, optimizer, **kwargs):
        self.step = step = self.trainer.run.step
        self.stages.append(step.stages.stage.name)
        self.batches.append({name: batch for batch in step.result.micro_batches[0] for name in batch.tasks})
        self.counts.append(max(int(state["step"]) for state in optimizer.state.values()))
        self.weights.append(toys.weights(model))


def run(tmp_path, tasks=(MOOD,), train=None, trusted=None, given=None, **settings):
    given = {"trusted_dataset": {tasks[0].name: trusted or toys.sentences(6, seed=50)}, **(given or {})}
    trainer = toys.trainer(tmp_path, list(tasks), train, given=given, **settings)
    steps = Steps(trainer)
    trainer.train()
    return trainer, steps


def test_steps_count_on_and_each_stage_has_a_fresh_optimiser(tmp_path):
    trainer, steps = run(tmp_path, max_steps=6)
    assert steps.stages == ["warm_up"] * 3 + ["main"] * 3 + ["self_training"] * 4 + ["finish"]
    assert steps.counts == [1, 2, 3, 1, 2, 3, 1, 2, 3, 4, 1]
    assert trainer.state.global_step == 11


def test_the_main_stage_runs_the_users_schedule_from_the_initial_weights(tmp_path):
    finish = {"epochs": 2, "learning_rate_factor": 0.3}
    _, steps = run(tmp_path, max_steps=6, learning_rate=0.012, lr_scheduler_type="constant", trusted_finish=finish)
    assert steps.stages == ["warm_up"] * 3 + ["main"] * 3 + ["self_training"] * 4 + ["finish"] * 2
    assert [1000 * rate for rate in steps.rates] == pytest.approx([12, 8, 4, 12, 12, 12, 12, 9, 6, 3, 3.6, 1.8])
    assert torch.equal(steps.before[3], steps.before[0]) and not torch.equal(steps.weights[2], steps.before[0])
    assert torch.equal(steps.before[6], steps.weights[5])


def test_an_automatic_finish_keeps_its_share_of_the_change(tmp_path, monkeypatch):
    def change(share):
        monkeypatch.setattr(Auto, "finish_weight", lambda self, context: share)
        _, steps = run(tmp_path / str(share), max_steps=2)
        return steps.weights[-1] - steps.before[steps.stages.index("finish")]

    assert toys.relative_error(change(0.25), 0.25 * change(1.0)) < 1e-3


def test_the_finish_trains_its_task_whatever_the_sampler_draws(tmp_path):
    sampler = {"name": "fixed", "shares": {"mood": 1, "size": 10**6}}
    _, steps = run(tmp_path, [MOOD, Task("size", text="text", label="size")], sampler=sampler, **FINISH)
    assert ["mood" in batches for batches in steps.batches] == [False] * 3 + [True] * 2


def test_successive_steps_go_through_all_trusted_rows(tmp_path):
    _, steps = run(tmp_path, noise_method={"name": "projection", "batch_size": 2}, trusted_finish="none")
    batches = [steps.step.stages.trusted_batches(step, ["mood"])["mood"].batch for step in range(3)]
    assert sorted(row for batch in batches for row in batch.rows.index) == [*range(48, 54)]


def test_the_finish_reads_trusted_rows_while_other_tasks_keep_training(tmp_path):
    _, steps = run(tmp_path, [MOOD, Task("size", text="text", label="size")], sampler="all", **FINISH)
    assert steps.stages == ["main"] * 3 + ["finish"] * 2
    assert all(batches["mood"].rows.index.max() < 48 for batches in steps.batches[:3])
    assert all(batches["mood"].rows.index.tolist() == [*range(48, 54)] for batches in steps.batches[3:])
    assert all(len(batches["size"].rows) == 8 for batches in steps.batches)


@pytest.mark.parametrize("clean", [False, True])
def test_only_clean_validation_may_roll_the_finish_back(tmp_path, clean):
    falling = iter(range(0, -9, -1))
    trainer, steps = run(
        tmp_path,
        [Task("mood", text="text", label="mood", clean_validation=clean)],
        given={
            "eval_dataset": toys.sentences(6, seed=9),
            "compute_metrics": lambda _: {"falling": next(falling)},
            "callbacks": [EarlyStoppingCallback(1)],
        },
        **{"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1},
        **{"load_best_model_at_end": True, "metric_for_best_model": "mood_falling", **FINISH},
    )
    assert len(steps.stages) == (2 if clean else 5)
    assert torch.equal(toys.weights(trainer.model), steps.weights[0 if clean else -1])


@pytest.mark.parametrize("method", ["none", "masking", "projection", "correction", "auto"])
def test_the_trusted_label_wins(tmp_path, method):
    train = toys.sentences(8)
    trusted = train.select([0]).map(lambda row: {"mood": "fine"})
    trainer, steps = run(tmp_path, train=train, trusted=trusted, noise_method=method)
    kept = [
        batches["mood"].rows for name, batches in zip(steps.stages, steps.batches, strict=True) if name != "warm_up"
    ]
    targets = torch.cat([rows.targets["mood"][rows.index == 0] for rows in kept if (rows.index == 0).any()][-2:])
    chosen = targets.argmax(1) if targets.ndim == 2 else targets
    assert {trainer.tasks[0].labels[index] for index in chosen} == {"fine"}


@pytest.mark.parametrize("method", ["masking", "correction", "auto"])
def test_classes_with_no_or_one_row_stay_finite(tmp_path, method):
    task = Task("mood", text="text", label="mood", labels=[*toys.MOODS, "rare", "unseen", "trusted only"])
    train = toys.sentences(12).map(lambda row, i: {"mood": row["mood"] if i else "rare"}, with_indices=True)
    trusted = toys.sentences(1, seed=50).map(lambda row: {"mood": "trusted only"})
    _, steps = run(tmp_path, [task], train, trusted, noise_method=method)
    assert steps.weights[-1].isfinite().all()
    assert not torch.equal(steps.weights[0], steps.weights[-1])


@pytest.mark.parametrize("name", ["size", "animals"])
def test_auto_corrects_numbers_after_a_warm_up(tmp_path, name):
    _, steps = run(tmp_path, [Task(name, text="text", label=name)], trusted=toys.sentences().take(9), max_steps=4)
    assert steps.stages == ["warm_up"] * 2 + ["main"] * 4 + ["finish"]
    assert steps.weights[-1].isfinite().all()


def test_trusted_rows_that_fill_blanks_are_read_and_do_not_make_the_labels_look_clean(tmp_path):
    rows = toys.sentences(8)
    train = [{**row, "animals": None} if number < 2 else row for number, row in enumerate(rows)]
    _, steps = run(tmp_path, [Task("animals", text="text", label="animals")], train, rows.take(2))
    assert sorted(steps.batches[steps.stages.index("main")]["animals"].rows.index) == [*range(2, 10)]
    assert not torch.equal(steps.before[-1], steps.weights[-1])  # the finish is kept


@pytest.mark.parametrize("name", ["mood", "tags", "animals"])
def test_votes_on_rows_of_weight_zero_change_nothing(tmp_path, name):
    task = Task(name, text="tokens" if name == "tags" else "text", votes="votes", row_weight="w")

    def outcome(folder, voters):
        train = [
            {
                task.text: row[task.text],
                "w": number % 2,
                "votes": dict.fromkeys("ab" if number % 2 else voters, row[name]),
            }
            for number, row in enumerate(toys.sentences(12))
        ]
        trainer, _ = run(folder, [task], train, given={"trusted_dataset": None}, max_steps=2)
        return toys.weights(trainer.model).tolist(), json.loads((folder / "sources.json").read_text())

    weights, sources = outcome(tmp_path / "many", "abc")
    assert (weights, sources) == outcome(tmp_path / "few", "a")
    assert '"c"' not in json.dumps(sources)


@pytest.mark.parametrize("method", ["auto", "none", "masking"])
def test_a_method_that_ignores_unlabelled_rows_says_so(tmp_path, caplog, method):
    given = {"unlabeled_dataset": toys.sentences(6, seed=7), "trusted_dataset": toys.sentences(6, seed=50)}
    toys.trainer(tmp_path, [MOOD], given=given, noise_method=method)
    assert caplog.text.count("ignores the unlabelled rows") == (method != "auto")


def test_auto_gives_texts_a_short_finish_in_batches_that_fit(tmp_path):
    tasks, model = [Task("reply", "causal_lm", text="text", label="other")], toys.backbone("llama")
    _, steps = run(tmp_path, tasks, model=model, per_device_train_batch_size=3)
    assert steps.stages == ["main"] * 3 + ["finish"] * 4
    assert {len(batches["reply"].rows) for batches in steps.batches} == {3}


def test_a_checkpoint_in_which_auto_meant_masking_resumes_with_masking(tmp_path, monkeypatch):
    tasks, given = [Task("size", text="text", label="size")], {"trusted_dataset": toys.sentences(6, seed=50)}
    with monkeypatch.context() as earlier:
        earlier.setattr(Auto, "suited_to", lambda self, labels: Masking())
        _, whole = run(tmp_path / "whole", tasks, save_strategy="steps", save_steps=2)
    resumed = toys.trainer(tmp_path / "resumed", tasks, given=given)
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-2"))
    assert torch.equal(toys.weights(resumed.model), whole.weights[-1])


@pytest.mark.parametrize("trusted", [None, toys.sentences(6, seed=50)], ids=["alone", "with trusted rows"])
@pytest.mark.parametrize("name", ["mood", "tags", "size", "animals"])
def test_unlabelled_rows_get_the_teachers_answers_and_resume_exactly(tmp_path, name, trusted):
    tasks = [Task(name, text="tokens" if name == "tags" else "text", label=name)]
    given = {"unlabeled_dataset": toys.sentences(48, seed=7).select_columns(tasks[0].text), "trusted_dataset": trusted}
    trainer, steps = run(tmp_path / "whole", tasks, given=given, save_strategy="steps", save_steps=2)
    read = [batches[name].rows for batches in steps.batches]
    unlabelled = [rows for rows in read if np.isin(rows.index, range(48, 96)).any()]
    assert trainer.run.keeps_last_model == bool(trusted)
    assert unlabelled and not np.isin(read[0].index, range(48, 96)).any()
    assert all((trainer.tasks[0].spec.unit_weights(trainer.tasks[0], r.targets[name]) > 0).all() for r in unlabelled)
    resumed = toys.trainer(tmp_path / "resumed", tasks, given=given)
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-4"))
    assert torch.equal(toys.weights(resumed.model), steps.weights[-1])


def test_auto_resumes_exactly_within_its_later_stages(tmp_path):
    settings = {"max_steps": 12, "save_strategy": "steps", "save_steps": 7}
    _, whole = run(tmp_path / "whole", **settings)
    assert [whole.stages[step] for step in (7, 14, 21)] == ["main", "self_training", "finish"]
    for step in (7, 14, 21):
        given = {"trusted_dataset": toys.sentences(6, seed=50)}
        resumed = toys.trainer(tmp_path / str(step), [MOOD], given=given, **settings)
        resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / f"checkpoint-{step}"))
        assert torch.equal(toys.weights(resumed.model), whole.weights[-1])
