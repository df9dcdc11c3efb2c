"""What a run does when the user sets nothing, and that what the user sets is kept."""

import dataclasses
import json
import logging

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score
from sklearn.preprocessing import StandardScaler
from transformers import BertConfig, TrainingArguments

from hf_mtl import MultiTaskConfig, MultiTaskModel, MultiTaskTrainer, Task, UserError, pipeline
from hf_mtl.storage import checksums
from hf_mtl.training import linear_probe
from hf_mtl.training.defaults import learning_rate
from hf_mtl.training.thresholds import best_logit_cut
from tests import toys

MOOD, ANIMALS = toys.four_tasks()[:1], toys.four_tasks()[2:3]
VALIDATION = toys.sentences(64, 9)


def trainer(folder, tasks=MOOD, rows=48, validation=VALIDATION, args=None, model=None, given=None, **settings):
    args = args or MultiTaskConfig(str(folder), use_cpu=True, disable_tqdm=True, **settings)
    model = model or toys.backbone(initializer_range=0.2)
    return MultiTaskTrainer(
        model, args, None, toys.sentences(rows), validation, toys.tokenizer(), tasks=tasks, **given or {}
    )


def test_the_default_run_keeps_its_best_weights_and_few_checkpoints(tmp_path, caplog):
    made = trainer(tmp_path)
    with caplog.at_level(logging.INFO, "hf_mtl"):
        made.train()
    scores = [entry["eval_score"] for entry in made.state.log_history if "eval_score" in entry]
    assert len(scores) == 4
    assert made.evaluate()["eval_score"] == max(scores)
    assert 1 <= len(list(tmp_path.glob("checkpoint-*"))) <= 2
    assert f"learning_rate: {made.args.learning_rate}" in caplog.text
    rates = sorted({group["initial_lr"] for group in made.optimizer.param_groups})
    assert rates == pytest.approx(
        [made.args.learning_rate, made.args.learning_rate * made.args.head_learning_rate_factor]
    )


def test_what_the_user_sets_is_kept_even_if_it_is_trainers_default_or_set_late(tmp_path):
    settings = {"learning_rate": 5e-5, "per_device_train_batch_size": 8, "warmup_steps": 0, "save_steps": 2}
    made = trainer(tmp_path, **settings)
    made.args.num_train_epochs = 1
    made.train()
    assert {name: getattr(made.args, name) for name in settings} == settings
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [f"checkpoint-{step}" for step in (2, 4, 6)]
    assert not made.args.load_best_model_at_end


def test_plain_arguments_behave_as_in_the_trainer(tmp_path):
    args, plain = (TrainingArguments(str(tmp_path), use_cpu=True) for _ in range(2))
    made = trainer(tmp_path, args=args)
    assert args.to_dict() == plain.to_dict()
    assert (made.tasks[0].pooling, args.head_init, args.head_learning_rate_factor) == ("stock", "random", 1)


def test_a_config_stays_open_for_the_next_trainer(tmp_path):
    args = dataclasses.replace(MultiTaskConfig(str(tmp_path), use_cpu=True), seed=1)
    epochs = [trainer(tmp_path, rows=rows, args=args).args.num_train_epochs for rows in (48, 900)]
    assert epochs[0] > epochs[1]


def test_without_validation_that_can_be_trusted_the_last_weights_are_kept(tmp_path):
    for made in (
        trainer(tmp_path, validation=None),
        trainer(tmp_path, given={"trusted_dataset": toys.sentences(6, 50)}),
    ):
        assert (made.args.load_best_model_at_end, made.args.eval_strategy) == (False, "no")


def test_larger_models_get_smaller_rates():
    configs = [
        BertConfig(hidden_size=width, num_hidden_layers=depth) for width, depth in ((384, 6), (768, 6), (768, 12))
    ]
    rates = [learning_rate(config, uses_adapter=False) for config in configs]
    assert rates[0] > rates[1] > rates[2] > 1e-5
    assert learning_rate(configs[2], uses_adapter=True) > rates[1]


@pytest.mark.parametrize("name", ["pooling", "head_init", "head_learning_rate_factor"])
def test_a_wrong_setting_is_named(name):
    with pytest.raises(UserError, match=name):
        MultiTaskConfig(**{name: 0})


def test_a_default_run_resumes_exactly_with_its_baselines(tmp_path):
    first = trainer(tmp_path / "first", MOOD + ANIMALS, max_steps=6, save_steps=3)
    first.train()
    second = trainer(tmp_path / "second", MOOD + ANIMALS, max_steps=6, save_steps=3)
    second.train(str(tmp_path / "first/checkpoint-3"))
    assert torch.equal(toys.weights(second.model), toys.weights(first.model))
    assert second.model.record.baselines == first.model.record.baselines != {}


def test_a_run_from_before_these_defaults_resumes_with_the_settings_that_it_had(tmp_path):
    old = {"learning_rate": 5e-5, "per_device_train_batch_size": 8, "num_train_epochs": 1, "warmup_steps": 0}
    new = {"pooling": "stock", "head_init": "random", "head_learning_rate_factor": 1, "tune_thresholds": False}
    first = trainer(tmp_path / "first", save_steps=3, **old, **new)
    first.train()
    checkpoint = tmp_path / "first/checkpoint-3"
    saved = json.loads((checkpoint / "training_args.json").read_text())
    (checkpoint / "training_args.json").write_text(json.dumps({name: saved[name] for name in saved if name not in new}))
    checksums.write(checkpoint, checksums.compute(checkpoint, list(checksums.read(checkpoint))))
    second = trainer(tmp_path / "second")
    second.args.load_best_model_at_end = False
    second.train(str(checkpoint))
    second.save_model()
    assert torch.equal(toys.weights(MultiTaskModel.from_pretrained(tmp_path / "second")), toys.weights(first.model))


@pytest.mark.parametrize("kind", ["classification", "regression", "multi_label"])
def test_the_probe_is_scikit_learns_model(monkeypatch, kind):
    monkeypatch.setattr(linear_probe, "_ITERATIONS", 100)
    random = np.random.default_rng(0)
    x = (random.normal(size=(60, 5)) * [1, 2, 3, 1, 2] + 4).astype(np.float32)
    noisy, z = x[:, :3] - 4 + random.normal(size=(60, 3)), StandardScaler().fit_transform(x)
    penalty = linear_probe._PENALTY_FOR_FEW
    if kind == "regression":
        y = noisy[:, :1].astype(np.float32)
        expected = Ridge(penalty / 2).fit(z, y).predict(z).reshape(-1, 1)
    elif kind == "multi_label":
        y = (noisy > 0).astype(np.float32)
        expected = np.stack(
            [LogisticRegression(alpha=penalty).fit(z, column).predict_proba(z)[:, 1] for column in y.T], 1
        )
    else:
        y = noisy.argmax(1)
        expected = LogisticRegression(alpha=penalty).fit(z, y).predict_proba(z)
    task = Task("t", kind, labels=None if kind == "regression" else list("abc"))
    weight, bias = linear_probe.fit_linear(task, torch.from_numpy(x), torch.from_numpy(y), torch.arange(60))
    logits = torch.from_numpy(x) @ weight.T + bias
    found = {"regression": logits, "multi_label": logits.sigmoid(), "classification": logits.softmax(1)}[kind]
    assert np.allclose(found, expected, atol=5e-3)


@pytest.mark.parametrize("family", ["bert", "albert", "gpt2"])
def test_heads_start_as_probes_and_their_scores_are_the_frozen_baseline(tmp_path, family):
    tasks, scores = toys.four_tasks(), {}
    for start in ("random", "linear_probe"):
        model = toys.backbone(family, initializer_range=0.2)
        made = trainer(tmp_path / start, tasks, 200, model=model, head_init=start, learning_rate=0.0, max_steps=1)
        made.train()
        scores[start] = made.evaluate()
    for task in tasks:
        assert scores["linear_probe"][f"eval_{task.name}_loss"] < scores["random"][f"eval_{task.name}_loss"] * 1.02
        frozen = made.model.record.baselines[task.name]["validation"]["frozen"]
        assert frozen == pytest.approx(
            {name: scores["linear_probe"][f"eval_{task.name}_{name}"] for name in frozen}, abs=1e-4
        )
    assert scores["linear_probe"]["eval_score"] > scores["random"]["eval_score"] + 0.15


def test_a_head_that_was_trained_or_loaded_is_not_probed_again(tmp_path):
    first = trainer(tmp_path / "first", max_steps=3)
    first.train()
    loaded = trainer(tmp_path / "second", learning_rate=0.0, max_steps=1)
    loaded.model.load_state_dict(first.model.state_dict())
    loaded.train()
    assert torch.equal(toys.weights(loaded.model), toys.weights(first.model))


@pytest.mark.parametrize("seed", range(5))
def test_the_cut_has_the_best_micro_f1(seed):
    random = np.random.default_rng(seed)
    targets = (random.random((40, 5)) < 0.2).astype(np.float32)
    logits = (targets + random.normal(size=targets.shape) - 3).round(1)
    best = max(f1_score(targets, logits > cut, average="micro") for cut in np.unique(logits))
    with_blank = torch.from_numpy(np.vstack([targets, np.full((1, 5), np.nan)]))
    cut = best_logit_cut(torch.from_numpy(np.vstack([logits, np.ones((1, 5))])), with_blank)
    assert f1_score(targets, logits > cut, average="micro") == pytest.approx(best)


def test_multi_label_answers_are_cut_at_the_tuned_threshold(tmp_path):
    scores = []
    for tunes in (False, True):
        made = trainer(tmp_path / str(tunes), ANIMALS, tune_thresholds=tunes, max_steps=2, head_init="random")
        made.train()
        scores.append(made.evaluate()["eval_animals_f1"])
    assert scores[1] > scores[0]
    labels, probabilities = pipeline(made.model).predict(VALIDATION)["animals"]
    assert labels == [[name for name in row if row[name] > 0.5] for row in probabilities]
