"""Ordinary calls that could lose a run, or silently train something else."""

import dataclasses

import pytest
import torch
from datasets import DatasetDict
from transformers import AutoModelForSequenceClassification, DataCollatorWithPadding, EarlyStoppingCallback

from hf_mtl import MultiTaskTrainer, Task, UserError
from tests import toys

MOOD = [Task("mood", text="text", label="mood")]
SAVING = {"save_strategy": "steps", "save_steps": 2}


def stock_script(folder, given=None, **settings):
    words = toys.tokenizer()
    rows = toys.sentences().with_transform(
        lambda batch: {**words(batch["text"]), "label": [toys.MOODS.index(m) for m in batch["mood"]]}
    )
    model = AutoModelForSequenceClassification.from_config(toys.config(num_labels=3))
    arguments = toys.arguments(folder, remove_unused_columns=False, **settings)
    return MultiTaskTrainer(model, arguments, DataCollatorWithPadding(words), rows, rows, **(given or {})), model


def test_no_route_overwrites_another_run(tmp_path):
    for name in "ab":
        toys.trainer(tmp_path / name, MOOD, **SAVING).train()
    with pytest.raises(UserError, match="already holds a run"):
        toys.trainer(tmp_path / "b", MOOD).save_model()
    with pytest.raises(UserError, match="already holds a run"):
        toys.trainer(tmp_path / "b", MOOD).train(str(tmp_path / "a" / "checkpoint-2"))


def test_a_trainer_may_write_first_but_not_mix_two_runs(tmp_path):
    trainer = toys.trainer(tmp_path, MOOD, **SAVING)
    trainer.save_metrics("eval", trainer.evaluate(toys.sentences()))
    trainer.save_model()
    trainer.train()
    with pytest.raises(UserError, match="already holds a run"):
        trainer.train()


def test_replacing_a_run_removes_its_own_files_only(tmp_path):
    toys.trainer(tmp_path, MOOD).save_model()
    (tmp_path / "checkpoint-500-keep").mkdir()
    trainer, _ = stock_script(tmp_path, overwrite_output_dir=True)
    trainer.train()
    trainer.save_model()
    assert (tmp_path / "checkpoint-500-keep").is_dir()
    assert not (tmp_path / "hf_mtl.json").exists()


def test_splits_are_not_taken_for_tasks(tmp_path):
    splits = DatasetDict(train=toys.sentences(), test=toys.sentences(seed=1))
    with pytest.raises(UserError, match="splits"):
        MultiTaskTrainer(toys.backbone(), toys.arguments(tmp_path), train_dataset=splits)


def test_a_users_optimizer_gets_the_adapter(tmp_path):
    model = toys.backbone()
    given = {"optimizers": (torch.optim.SGD(model.parameters(), 0.1), None), "peft_config": {"r": 2}}
    toys.trainer(tmp_path, MOOD, model=model, given=given).train()
    assert model.encoder.layer[0].attention.self.value.lora_B.default.weight.any()


def test_a_transformed_dataset_keeps_the_stock_model(tmp_path):
    trainer, model = stock_script(tmp_path, eval_strategy="steps", eval_steps=2, load_best_model_at_end=True, **SAVING)
    trainer.train()
    assert trainer.model is model
    assert trainer.state.best_metric == pytest.approx(trainer.evaluate()["eval_loss"])


def noisy(folder, tasks=MOOD, **settings):
    given = {"trusted_dataset": toys.sentences(6, seed=50), "eval_dataset": toys.sentences(seed=7)}
    return toys.trainer(folder, tasks, given=given, **{"noise_method": "auto", "max_steps": 4, **SAVING, **settings})


def test_the_last_checkpoint_stays_when_validation_is_noisy(tmp_path):
    trainer = noisy(tmp_path, eval_strategy="steps", eval_steps=2, load_best_model_at_end=True, save_total_limit=1)
    trainer.train()
    assert (tmp_path / f"checkpoint-{trainer.state.global_step}").is_dir()


def test_resuming_refuses_other_stages(tmp_path):
    noisy(tmp_path).train()
    with pytest.raises(UserError, match="max_steps was 4 and is now 20"):
        noisy(tmp_path, max_steps=20).train(True)
    with pytest.raises(UserError, match="noise method of task"):
        noisy(tmp_path, [dataclasses.replace(MOOD[0], noise_method="masking")]).train(True)


def test_max_length_applies_to_a_continued_run(tmp_path):
    toys.trainer(tmp_path / "a", MOOD, max_length=8).save_model()
    for given, expected in ((None, 8), (64, 64)):
        assert (
            toys.trainer(tmp_path / "b", MOOD, model=str(tmp_path / "a"), max_length=given).tasks[0].max_length
            == expected
        )


def test_the_default_best_metric(tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, **SAVING}
    assert dataclasses.replace(toys.arguments(tmp_path, **best), seed=1).metric_for_best_model == "score"
    assert toys.arguments(tmp_path, lr_scheduler_type="reduce_lr_on_plateau", **best).metric_for_best_model == "loss"
    given = {"eval_dataset": toys.sentences(), "callbacks": [EarlyStoppingCallback()]}
    assert toys.trainer(tmp_path, MOOD, given=given).args.metric_for_best_model == "score"


@pytest.mark.parametrize("settings", [{"ignore_data_skip": True}, {"accelerator_config": {"split_batches": True}}])
def test_settings_without_effect_are_refused(tmp_path, settings):
    with pytest.raises(UserError, match=r"ignore_data_skip|split_batches"):
        toys.trainer(tmp_path, MOOD, **settings)


def test_smoothing_follows_a_soft_targets_weight():
    task = Task("t", kind="classification", labels=["a", "b"])
    losses = task.spec.loss(task, torch.tensor([[2.0, 0.0]] * 2), torch.tensor([[1.0, 0.0], [0.1, 0.0]]), 0.2)
    assert losses[1] == pytest.approx(0.1 * losses[0].item())
