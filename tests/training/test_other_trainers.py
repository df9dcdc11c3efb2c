"""`MultiTaskMixin` on `SFTTrainer` and `Seq2SeqTrainer`, against those trainers and the methods written by hand."""

import logging

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainingArguments

from hf_mtl import MultiTaskConfig, MultiTaskMixin, MultiTaskTrainer, Task, UserError
from tests import chats, own_losses, toys
from tests.other_trainers import SFT, SFTTrainer, beside_reference, build, datasets
from tests.training.test_named_losses import classifier, labelled, update


@pytest.mark.parametrize(
    ("script", "keyed", "settings"),
    [
        ("sft", False, {"gradient_accumulation_steps": 2}),
        ("sft", True, {"gradient_accumulation_steps": 2, "packing": True, "max_length": 64, "loss_type": "dft"}),
        ("seq2seq", False, {"dropout": 0.0}),  # without padding, dropout draws other masks
        ("seq2seq", True, {"label_smoothing_factor": 0.1}),
    ],
)
def test_one_dataset_gives_the_trainers_own_update_and_log(tmp_path, script, keyed, settings):
    settings = {"train_sampling_strategy": "random", "per_device_train_batch_size": 2, "dropout": 0.1, **settings}
    rows = datasets(script)["chat"]
    expected = update(stock := build(tmp_path / "stock", script, rows, stock=True, **settings))
    ours = build(tmp_path / "ours", script, {"chat": rows} if keyed else rows, **settings)
    assert toys.relative_error(update(ours), expected) < 1e-4
    logged = stock.state.log_history[0]
    assert {name: ours.state.log_history[0][name] for name in logged} == pytest.approx(logged, rel=1e-4)


@pytest.mark.parametrize(
    ("script", "method", "settings", "path"),
    [
        ("sft", "metabalance", {}, "Fast path"),
        ("sft", "projection", {"padding_free": True}, "own batches and losses"),
        ("seq2seq", "projection", {}, "Fast path"),
        ("seq2seq", "metabalance", {}, "Fast path"),
    ],
)
def test_a_method_equals_the_one_written_by_hand(tmp_path, caplog, script, method, settings, path):
    with caplog.at_level(logging.INFO, "hf_mtl"):
        found, trainer = beside_reference(tmp_path, script, method, gradient_accumulation_steps=2, **settings)
    assert toys.relative_error(found["weights"] - found["start"], found["expected"] - found["start"]) < 1e-4
    assert path in caplog.text and "pairs/loss" in trainer.state.log_history[0]


def test_a_loss_that_is_not_finite_ends_the_one_pass_path_too(tmp_path):
    trainer = build(tmp_path, "sft", datasets("sft", 3), given={"sampler": "all"})
    [token] = trainer.processing_class.encode("Q")  # which only "pairs" has
    trainer.model.get_input_embeddings().weight.data[token] = torch.nan
    with pytest.raises(UserError, match=r"Task 'pairs': its loss is not finite \(nan\) in step 1"):
        trainer.train()


def lengths(output):
    return {"length": output.predictions.shape[1], "first": output.predictions[:, 1].mean()}


@pytest.mark.parametrize(
    ("script", "settings", "given"),
    [
        ("sft", {}, {}),
        ("seq2seq", {"predict_with_generate": True, "generation_max_length": 4}, {"compute_metrics": lengths}),
    ],
)
def test_each_dataset_is_scored_as_the_trainer_scores_it(tmp_path, script, settings, given):
    data, tasks = datasets(script, 5), [Task("text", role="auxiliary")]
    ours = build(tmp_path, script, data, given={"eval_dataset": data, "tasks": tasks, **given}, **settings)
    expected = {}
    for name, rows in data.items():
        stock = build(tmp_path, script, rows, stock=True, given=given, **settings)
        expected |= stock.evaluate(rows, metric_key_prefix=f"eval_{name}")
    expected = {name: value for name, value in expected.items() if not name.endswith(("time", "second"))}
    expected["eval_loss"] = (expected["eval_chat_loss"] + expected["eval_pairs_loss"]) / 2
    for metrics in (ours.evaluate(), ours.evaluate(data)):
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("script", ["sft", "seq2seq"])
def test_trusted_rows_steer_their_task_and_the_run_resumes_exactly(tmp_path, script):
    data = datasets(script)

    def trainer(**settings):
        given = {"trusted_dataset": {"pairs": data["pairs"].select(range(3))}, "eval_dataset": data}
        given |= {"noise_method": "masking", "sampler": {"name": "exp3", "draws": 4}, "gradient_method": "unit_norm"}
        given |= {"peft_config": LoraConfig(r=2, task_type="CAUSAL_LM")} if script == "sft" else {}
        return build(tmp_path, script, data, dropout=0.1, given=given, optim="adamw_torch", **settings)

    first = trainer(save_strategy="steps", save_steps=2)
    expected = update(first)
    masked = {name for entry in first.state.log_history for name in entry if name.endswith("/masked")}
    assert masked == {"pairs/masked"} and expected.any()
    assert torch.equal(update(trainer(), resume_from_checkpoint=str(tmp_path / "checkpoint-2")), expected)
    assert "eval_text_loss" in first.evaluate(data)


def test_a_model_id_and_a_formatting_function_reach_the_trainer_and_the_stock_model_is_saved(tmp_path):
    data = dict.fromkeys(("loud", "quiet"), datasets("sft")["text"])
    trainer = SFT(
        chats.decoder(tmp_path / "model"),
        own_losses.arguments(tmp_path / "out", TrainingArguments, max_steps=1),
        train_dataset=data,
        eval_dataset=data,
        formatting_func=lambda row: "hello",
        sampler="all",
    )
    assert {trainer.processing_class.decode(rows[0]["input_ids"]) for rows in trainer.train_dataset.values()} == {
        "hello<|endoftext|>"
    }
    trainer.train()
    loss = trainer.evaluate()["eval_quiet_loss"]
    trainer.save_model()
    assert torch.equal(
        toys.weights(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), toys.weights(trainer.model)
    )
    card = (tmp_path / "out" / "README.md").read_text()
    assert "loud" in card and f"{loss:.3f}"[:-1] in card and "runtime" not in card


def test_a_classifiers_head_is_shared_among_its_datasets(tmp_path):
    """The packed pass against the script's own loss, to which a hook on the model makes it fall back."""

    def trained(name, hooked):
        model, data = classifier(), {"a": labelled(12), "b": labelled(12, 1)}
        if hooked:
            model.register_forward_hook(lambda *_: None)
        args = own_losses.arguments(tmp_path / name, gradient_accumulation_steps=2, max_steps=2)
        trainer = MultiTaskTrainer(model, args, own_losses.collator(), data, gradient_method="unit_norm")
        return update(trainer), type(trainer.setup)

    (packed, one), (padded, other) = trained("packed", False), trained("padded", True)
    assert one is not other and toys.relative_error(packed, padded) < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: {"train": data | {"text": data["text"].to_iterable_dataset()}}, r"\['text'\] is a Iterable"),
        (lambda data: {"train": data | {"text": data["text"].select([])}}, r"\['text'\] has no rows"),
        (lambda data: {"given": {"trusted_dataset": data}, "packing": True}, "Leave out packing"),
        (lambda data: {"given": {"tasks": [Task("code")]}}, "'code': train_dataset has only"),
        (lambda data: {"activation_offloading": True}, "activation_offloading"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_refused(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        build(tmp_path, "sft", **{"train": (data := datasets("sft", 3))} | change(data))


def test_other_configs_and_other_trainers_of_trl_are_refused(tmp_path):
    with pytest.raises(UserError, match="needs an SFTConfig"):
        SFT("model", MultiTaskConfig(str(tmp_path)))
    distilling = type("GKDTrainer", (SFTTrainer,), {"__module__": "trl.experimental"})
    with pytest.raises(UserError, match="cannot extend GKDTrainer"):
        type("Ours", (MultiTaskMixin, distilling), {})("model")
