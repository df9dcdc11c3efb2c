"""A setting is honoured or refused: in a search, after construction, and on resuming."""

import json

import optuna
import pytest
import torch

from hf_mtl import GradientMethod, MultiTaskConfig, MultiTaskTrainer, UserError
from hf_mtl.training.search import search_objective
from tests import toys

MOOD = toys.four_tasks()[:1]
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "learning_rate": 1e-3}


def search(folder, name, values, **options):
    rows = toys.sentences(64)
    args = toys.arguments(folder, max_steps=40, learning_rate=1e-2)
    trainer = MultiTaskTrainer(None, args, None, rows, rows, toys.tokenizer(), lambda: toys.backbone(), tasks=MOOD)
    grid = optuna.samplers.GridSampler({name: values})
    return trainer.hyperparameter_search(
        lambda trial: {name: trial.suggest_categorical(name, values)}, n_trials=2, sampler=grid, **options
    )


@pytest.mark.parametrize("direction", [None, "minimize"])
def test_a_search_picks_the_better_model(tmp_path, direction):
    best = search(tmp_path, "learning_rate", [1e-9, 1e-2], direction=direction)
    assert best.hyperparameters == {"learning_rate": 1e-2}


def test_a_search_over_a_setting_that_cannot_change_is_refused(tmp_path):
    with pytest.raises(UserError, match="max_length was changed"):
        search(tmp_path, "max_length", [8, 16])


@pytest.mark.parametrize(
    ("best_metric", "settings", "direction", "expected"),
    [
        ("score", {}, None, (1, "maximize")),
        ("loss", {}, None, (2, "minimize")),
        ("loss", {"metric_for_best_model": "f1"}, None, (3, "maximize")),
        ("loss", {"metric_for_best_model": "f1"}, "minimize", (2, "minimize")),
        ("score", {"metric_for_best_model": "loss"}, "maximize", (1, "maximize")),
        ("loss", {}, "maximize", (None, "maximize")),
    ],
)
def test_what_a_search_optimises(tmp_path, best_metric, settings, direction, expected):
    objective, direction = search_objective(MultiTaskConfig(tmp_path, **settings), best_metric, None, direction)
    assert (objective and objective({"eval_score": 1, "eval_loss": 2, "eval_f1": 3}), direction) == expected


def test_a_noise_method_set_after_construction_is_used(tmp_path):
    trainer = toys.trainer(tmp_path, MOOD, given={"trusted_dataset": toys.sentences(6, 50)}, noise_method="none")
    trainer.args.noise_method = "projection"
    trainer.train()
    assert "projection" in dict(row[:2] for row in trainer.model.record.methods)["noise_method of mood"]


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 0.05},
        {"lr_scheduler_type": "cosine"},
        {"warmup_steps": 3},
        {"optim": "sgd"},
        {"weight_decay": 0.3},
        {"adam_beta2": 0.9},
        {"max_grad_norm": 0.1},
    ],
    ids=lambda change: min(change),
)
def test_resuming_refuses_a_change_that_the_checkpoint_would_overrule(tmp_path, change):
    toys.trainer(tmp_path, MOOD, **SAVING).train()
    with pytest.raises(UserError, match=f"{min(change)} was"):
        toys.trainer(tmp_path, MOOD, **SAVING | change).train(str(tmp_path / "checkpoint-2"))


def test_resuming_refuses_a_users_optimizer_with_another_rate(tmp_path):
    def trainer(rate):
        model = toys.backbone()
        given = {"optimizers": (torch.optim.SGD(model.parameters(), rate), None)}
        return toys.trainer(tmp_path, MOOD, model=model, given=given, **SAVING)

    trainer(0.1).train()
    with pytest.raises(UserError, match=r"learning_rate was 0\.1 and is now 0\.2"):
        trainer(0.2).train(str(tmp_path / "checkpoint-2"))


def test_resuming_follows_new_intervals(tmp_path):
    toys.trainer(tmp_path, MOOD, **SAVING).train()
    changed = {"save_steps": 1, "logging_strategy": "steps", "logging_steps": 1}
    toys.trainer(tmp_path, MOOD, **SAVING | changed).train(str(tmp_path / "checkpoint-2"))
    assert json.loads((tmp_path / "checkpoint-3/trainer_state.json").read_text())["log_history"][-1]["step"] == 3


@pytest.mark.parametrize(
    ("metric", "greater"), [("asr_wer", False), ("size_mape", False), ("error_type_accuracy", True)]
)
def test_the_best_model_has_the_least_error(metric, greater):
    assert MultiTaskConfig(metric_for_best_model=metric).greater_is_better == greater


def test_the_best_checkpoint_survives_a_move_of_the_folder(tmp_path):
    def trainer(folder):
        given = {
            "eval_dataset": toys.sentences(4),
            "compute_metrics": lambda output: {"early": -made.state.global_step},
        }
        best = {"load_best_model_at_end": True, "metric_for_best_model": "mood_early", "save_total_limit": 2}
        return toys.trainer(folder, MOOD, given=given, eval_strategy="steps", eval_steps=2, **best, **SAVING)

    made = trainer(tmp_path / "a")
    made.train()
    expected = toys.weights(made.model)
    made = trainer((tmp_path / "a").rename(tmp_path / "b"))
    made.args.max_steps = 8
    made.train(True)
    assert torch.equal(toys.weights(made.model), expected)


def test_other_validation_data_is_used_and_other_training_data_refused(tmp_path):
    trainer = toys.trainer(tmp_path, MOOD, given={"eval_dataset": toys.sentences(4)})
    trainer.eval_dataset = other = toys.sentences(9, 3)
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate(other)["eval_loss"]
    trainer.train_dataset = other
    with pytest.raises(UserError, match="training data was changed"):
        trainer.train()


def test_resuming_refuses_other_options_of_a_users_object(tmp_path):
    class Scaled(GradientMethod):
        def __init__(self, factor):
            self.factor = factor

        def weigh(self, gram, tasks):
            return [self.factor] * len(tasks.names)

    toys.trainer(tmp_path, gradient_method=Scaled(0.5), **SAVING).train()
    with pytest.raises(UserError, match="an option of gradient_method"):
        toys.trainer(tmp_path, gradient_method=Scaled(0.9), **SAVING).train(str(tmp_path / "checkpoint-2"))
