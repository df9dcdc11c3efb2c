"""What works with `Trainer` works alike."""

import copy
import dataclasses
import inspect
import json
import logging

import pytest
import torch
from datasets import Dataset
from transformers import (
    AutoModelForSequenceClassification,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from hf_mtl import MultiTaskModel, MultiTaskTrainer, Task, UserError
from hf_mtl.methods import gradient_method
from tests import reference, toys

SAME_BATCHES = {
    "train_sampling_strategy": "sequential",
    "per_device_train_batch_size": 8,
    "learning_rate": 1e-3,
    "max_steps": 8,
    "weight_decay": 0.1,
    "warmup_steps": 2,
    "adam_epsilon": 1e-5,
}
QUIET = {"disable_tqdm": True, "save_strategy": "no", "use_cpu": True}


def tokenized(task, rows):
    batch = reference.stock_batch(task, rows, toys.tokenizer())
    return Dataset.from_dict({key: value.tolist() for key, value in batch.items()})


@pytest.mark.parametrize("task", toys.four_tasks(), ids=lambda task: task.name)
def test_one_task_follows_the_stock_trainer(tmp_path, task):
    ours = toys.trainer(tmp_path / "ours", [task], **SAME_BATCHES)
    [stock] = reference.stock_models(ours.model, tmp_path / "start").values()
    start, dropped_in = toys.weights(stock), copy.deepcopy(stock)
    data = tokenized(ours.tasks[0], toys.sentences())
    expected = Trainer(
        stock, TrainingArguments(str(tmp_path / "stock"), **QUIET, **SAME_BATCHES), train_dataset=data
    ).train()
    assert ours.train().training_loss == pytest.approx(expected.training_loss, rel=1e-5)
    [trained] = reference.stock_models(ours.model, tmp_path / "end").values()
    assert toys.relative_error(toys.weights(trained) - start, toys.weights(stock) - start) < 1e-3

    MultiTaskTrainer(
        dropped_in, TrainingArguments(str(tmp_path / "in"), **QUIET, **SAME_BATCHES), train_dataset=data
    ).train()
    assert toys.relative_error(toys.weights(dropped_in) - start, toys.weights(stock) - start) < 1e-3


def test_a_stock_script_keeps_its_metric_names_and_saves_a_stock_model(tmp_path):
    tokenizer = toys.tokenizer()
    data = toys.sentences().map(lambda row: {**tokenizer(row["text"]), "label": toys.MOODS.index(row["mood"])})
    model = AutoModelForSequenceClassification.from_config(toys.config(num_labels=3))
    args = TrainingArguments(
        str(tmp_path),
        use_cpu=True,
        disable_tqdm=True,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        learning_rate=1e-2,
        num_train_epochs=8,
    )
    accuracy = lambda output: {"accuracy": (output.predictions.argmax(1) == output.label_ids).mean()}  # noqa: E731
    trainer = MultiTaskTrainer(model, args, DataCollatorWithPadding(tokenizer), data, data, compute_metrics=accuracy)
    trainer.train()
    trainer.save_model()
    assert trainer.model is model
    assert trainer.evaluate()["eval_accuracy"] > 0.9
    assert torch.equal(toys.weights(AutoModelForSequenceClassification.from_pretrained(tmp_path)), toys.weights(model))


def test_the_constructor_keeps_the_stock_order():
    stock, ours = (list(inspect.signature(cls).parameters) for cls in (Trainer, MultiTaskTrainer))
    assert ours[: len(stock)] == stock


class Events(TrainerCallback):
    def __init__(self):
        self.seen = []

    def __getattribute__(self, name):
        if name.startswith("on_") and name != "on_prediction_step":
            return lambda args, state, control, **kwargs: self.seen.append((name, state.global_step, state.epoch))
        return super().__getattribute__(name)


def test_callbacks_and_schedulers_see_the_same_run(tmp_path):
    settings = {
        "max_steps": -1,
        "num_train_epochs": 2,
        "gradient_accumulation_steps": 2,
        "eval_strategy": "epoch",
        "logging_strategy": "steps",
        "logging_steps": 2,
        "lr_scheduler_type": "cosine",
        "learning_rate": 1e-3,
    }
    events, rows = [Events(), Events()], toys.sentences()
    given = {"callbacks": events[:1], "eval_dataset": rows}
    ours = toys.trainer(tmp_path / "ours", toys.four_tasks()[:1], given=given, **settings)
    [model] = reference.stock_models(ours.model, tmp_path / "start").values()
    data = tokenized(ours.tasks[0], rows)
    stock = Trainer(
        model, TrainingArguments(str(tmp_path / "stock"), **QUIET, **settings), None, data, data, callbacks=events[1:]
    )
    ours.train(), stock.train()
    assert events[0].seen == events[1].seen
    rates = [[entry.get("learning_rate") for entry in trainer.state.log_history] for trainer in (ours, stock)]
    assert rates[0] == rates[1]


def test_early_stopping_and_the_best_model(tmp_path):
    tasks = toys.four_tasks(("size",))
    given = {"eval_dataset": toys.datasets(tasks, seed=9), "callbacks": [EarlyStoppingCallback(2)]}
    trainer = toys.trainer(
        tmp_path,
        tasks,
        given=given,
        max_steps=200,
        learning_rate=0.1,
        eval_strategy="steps",
        eval_steps=3,
        save_strategy="steps",
        save_steps=3,
        load_best_model_at_end=True,
    )
    trainer.train()
    scores = [entry["eval_score"] for entry in trainer.state.log_history if "eval_score" in entry]
    metrics = trainer.evaluate()
    assert trainer.state.global_step < 200
    assert scores[-1] <= metrics["eval_score"] == max(scores)
    assert metrics["eval_score"] == pytest.approx(
        (metrics["eval_mood_accuracy"] + metrics["eval_tags_f1"] + metrics["eval_animals_f1"]) / 3
    )


def test_every_kind_learns_and_is_logged(tmp_path):
    tasks = toys.four_tasks()
    given = {"eval_dataset": toys.datasets(tasks, seed=9)}
    model = toys.backbone(dropout=0.02, initializer_range=0.1, hidden_size=64, num_attention_heads=8)
    trainer = toys.trainer(
        tmp_path,
        tasks,
        toys.datasets(tasks, 300),
        model=model,
        given=given,
        max_steps=120,
        learning_rate=5e-3,
        per_device_train_batch_size=16,
        logging_strategy="steps",
        include_num_input_tokens_seen="all",
    )
    trainer.train()
    metrics = trainer.evaluate()
    assert min(metrics[f"eval_{key}"] for key in ("mood_accuracy", "tags_f1", "animals_f1", "size_pearson")) > 0.75
    assert {"mood/loss", "tags/share", "size/weight"} <= set(trainer.state.log_history[0])
    assert trainer.state.num_input_tokens_seen > 120 * 4 * 8 * 4
    json.dumps(trainer.state.log_history)


def test_report_to_receives_task_figures(tmp_path, monkeypatch):
    logs = []

    class Reporter(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            json.dumps({**args.to_dict(), **model.config.to_dict()})

        def on_log(self, args, state, control, **kwargs):
            logs.append(kwargs["logs"])

    monkeypatch.setitem(
        inspect.getmodule(Trainer).get_reporting_integration_callbacks.__globals__["INTEGRATION_TO_CALLBACK"],
        "mlflow",
        Reporter,
    )
    monkeypatch.setattr("hf_mtl.training.arguments.get_available_reporting_integrations", lambda: ["mlflow"])

    toys.trainer(
        tmp_path, report_to="mlflow", logging_strategy="steps", logging_steps=1, gradient_method=gradient_method("mgda")
    ).train()
    assert logs[0]["mood/loss"] > 0


def test_a_users_optimizer_also_trains_the_new_heads(tmp_path):
    model = toys.backbone()
    trainer = toys.trainer(
        tmp_path, model=model, given={"optimizers": (torch.optim.SGD(model.parameters(), 0.1), None)}
    )
    before = toys.weights(trainer.model.heads)
    trainer.train()
    assert (toys.weights(trainer.model.heads) != before).float().mean() > 0.9


def test_model_init_gives_the_same_run_twice(tmp_path):
    tasks = toys.four_tasks()
    trainer = MultiTaskTrainer(
        None,
        toys.arguments(tmp_path),
        None,
        toys.datasets(tasks),
        None,
        toys.tokenizer(),
        lambda: toys.backbone(),
        tasks=tasks,
    )
    assert trainer.train().training_loss == trainer.train().training_loss


def test_collators_and_metric_functions_by_task(tmp_path):
    tokenizer, calls = toys.tokenizer(), []

    def collate(features):
        calls.append(len(features))
        return DataCollatorWithPadding(tokenizer)(features)

    given = {
        "data_collator": {
            "mood": collate,
            "animals": collate,
            "size": collate,
            "tags": DataCollatorForTokenClassification(tokenizer),
        },
        "compute_metrics": {"tags": lambda output: {"words": (output.label_ids != -100).sum()}},
        "eval_dataset": {"tags": toys.sentences()},
    }
    collated, plain = toys.trainer(tmp_path / "a", given=given), toys.trainer(tmp_path / "b")
    assert collated.train().training_loss == pytest.approx(plain.train().training_loss, rel=1e-5)
    assert calls[-1] == 8
    assert collated.evaluate()["eval_tags_words"] == sum(map(len, toys.sentences()["tags"]))


def test_predict_needs_no_labels(tmp_path):
    output = toys.trainer(tmp_path).predict(toys.sentences(5).remove_columns(["mood", "size"]))
    assert output.predictions["mood"].shape == (5, 3)
    assert set(output.label_ids) == {"tags", "animals"}
    assert "test_tags_f1" in output.metrics


def test_weight_zero_is_evaluated_but_never_trained(tmp_path):
    tasks = toys.four_tasks()
    tasks[0].weight = 0
    trainer = toys.trainer(tmp_path, tasks, given={"eval_dataset": toys.sentences()})
    before = toys.weights(trainer.model.head("mood"))
    trainer.train()
    assert torch.equal(toys.weights(trainer.model.head("mood")), before)
    assert "eval_mood_accuracy" in trainer.evaluate()


def test_a_saved_run_trains_on_with_its_heads(tmp_path):
    first = toys.trainer(tmp_path / "first")
    first.train()
    first.save_model()
    second = MultiTaskTrainer(
        str(tmp_path / "first"), toys.arguments(tmp_path / "second"), train_dataset=toys.sentences()
    )
    assert torch.equal(toys.weights(second.model), toys.weights(first.model))
    assert isinstance(second.model, MultiTaskModel)
    with pytest.raises(UserError, match="other `labels`"):
        toys.trainer(tmp_path / "third", [Task("mood", labels=["x", "y"])], model=str(tmp_path / "first"))


def test_an_earlier_run_is_only_replaced_on_request(tmp_path):
    toys.trainer(tmp_path, save_strategy="steps", max_steps=4).train()
    with pytest.raises(UserError, match="already holds a run"):
        toys.trainer(tmp_path).train()
    (tmp_path / "notes.txt").write_text("mine")
    toys.trainer(tmp_path, save_strategy="steps", overwrite_output_dir=True).train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-3", "notes.txt"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gradient_method": "projection"}, "auxiliary"),
        ({"gradient_method": "projecton"}, "Did you mean 'projection'"),
        ({"sampler": {"name": "exp3", "etta": 1}}, "Did you mean 'eta'"),
        ({"tuning_free_l2": True, "weight_decay": 0.1}, "weight_decay"),
        ({"max_length": 600}, "between 4 and 512"),
        ({"dataloader_num_workers": 2}, "dataloader_num_workers"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"metric_for_best_model": "accuracy", "given": {"eval_dataset": toys.sentences()}}, "mood_accuracy"),
        ({"given": {"eval_dataset": {"moods": toys.sentences()}}}, "Did you mean 'mood'"),
        ({"given": {"eval_dataset": toys.sentences().remove_columns("size")}}, "column 'size'"),
        ({"given": {"compute_loss_func": print}}, "TaskKind"),
        ({"train": {"mood": toys.sentences()}}, "train_dataset has only mood"),
        ({"train": iter(toys.sentences())}, "only once"),
        ({"tasks": toys.four_tasks(("mood", "tags", "animals", "size"))}, "primary"),
        ({"tasks": [dataclasses.replace(toys.four_tasks()[0], weight=0)]}, "weight 0"),
        ({"model": toys.backbone().requires_grad_(False), "gradient_method": "mgda"}, "frozen"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_refused_at_construction(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        toys.trainer(tmp_path, **settings)


def test_a_frozen_backbone_trains_its_heads(tmp_path):
    trainer = toys.trainer(tmp_path, model=toys.backbone().requires_grad_(False), sampler="exp3", max_steps=12)
    before = toys.weights(trainer.model.backbone), toys.weights(trainer.model.heads)
    trainer.train()
    assert torch.equal(toys.weights(trainer.model.backbone), before[0])
    assert not torch.equal(toys.weights(trainer.model.heads), before[1])


def test_a_token_for_loading_reaches_no_log(tmp_path):
    arguments = toys.arguments(tmp_path, model_init_kwargs={"token": "hf_secret"})
    assert "hf_secret" not in arguments.to_json_string()
    assert arguments.model_init_kwargs == {"token": "hf_secret"}


@pytest.mark.parametrize("part", ["encoder.layer.0", ""])
@pytest.mark.parametrize("method", ["metabalance", "projection", "sum"])
def test_a_callback_may_freeze_and_thaw_layers(tmp_path, part, method):
    class Freezer(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            model.backbone.get_submodule(part).requires_grad_(state.global_step != 1)

    trainer = toys.trainer(
        tmp_path, toys.four_tasks(("tags",)), gradient_method=method, given={"callbacks": [Freezer()]}
    )
    seen = toys.Gradients(trainer)
    trainer.train()
    weight = trainer.model.backbone.encoder.layer[0].output.dense.weight
    assert [weight in update for update in seen.updates] == [True, False, True]


def test_the_choices_are_printed_when_logging_is_not_set_up(tmp_path, capsys, monkeypatch):
    logger = logging.getLogger("hf_mtl")
    for name, value in {"propagate": False, "handlers": [], "level": logging.NOTSET}.items():
        monkeypatch.setattr(logger, name, value)
    toys.trainer(tmp_path, disable_tqdm=False, max_steps=1).train()
    assert "Fast path" in capsys.readouterr().err
