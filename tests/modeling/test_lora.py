import json

import pytest
import torch
from peft import LoraConfig, PeftModel, PrefixTuningConfig
from transformers import AutoModel

import hf_mtl
from hf_mtl import MultiTaskModel, MultiTaskTrainer, Task, UserError
from hf_mtl.cli import main
from tests import reference, toys
from tests.devices import scenarios

METHODS = scenarios.METHODS | scenarios.STAGED
ROWS = toys.sentences(7, 9)


def logits(trainer):
    return {name: torch.from_numpy(own) for name, own in trainer.predict(ROWS).predictions.items()}


@pytest.mark.parametrize(
    ("family", "options", "path"),
    [
        ("bert", {}, "Fast path"),
        ("modernbert", {"target_modules": "all-linear", "lora_dropout": 0.1}, "Fast path"),
        ("bert", {"target_modules": "all-linear", "init_lora_weights": "pissa"}, "Fast path"),
        ("bert", {"use_dora": True}, "Slower exact path"),
        ("bert", {"target_modules": ["word_embeddings", "query"], "bias": "all"}, "Slower exact path"),
    ],
)
def test_a_lora_run_reloads_and_exports_merged(tmp_path, caplog, family, options, path):
    given = {"peft_config": LoraConfig(r=2, **options)}
    trainer = toys.trainer(tmp_path / "run", model=toys.backbone(family), given=given, gradient_method="mgda")
    before = {name: parameter.clone() for name, parameter in trainer.model.backbone.named_parameters()}
    with caplog.at_level("INFO", "hf_mtl"):
        trainer.train()
    assert path in caplog.text
    moved = [name for name, now in trainer.model.backbone.named_parameters() if not torch.equal(now, before[name])]
    assert moved and all("lora_" in name or ("bias" in options and name.endswith("bias")) for name in moved)
    trainer.save_model()
    expected = logits(trainer)

    reloaded = MultiTaskTrainer(MultiTaskModel.from_pretrained(tmp_path / "run"), toys.arguments(tmp_path / "again"))
    torch.testing.assert_close(logits(reloaded), expected, rtol=0, atol=0)
    for task, stock in zip(
        trainer.tasks, reference.stock_models(reloaded.model, tmp_path / "out").values(), strict=True
    ):
        assert not any("lora" in name for name in stock.state_dict())
        batch = reference.stock_batch(task, ROWS, toys.tokenizer())
        merged, own = stock.eval()(**batch).logits, expected[task.name]
        if task.spec.per_word:
            merged, own = merged[batch["labels"] != -100], own[own[..., 0] != -100]
        torch.testing.assert_close(merged, own, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.every_third
def test_one_pass_gives_the_adapter_what_one_pass_for_each_task_does(tmp_path, monkeypatch, caplog, name):
    def run():
        settings = {"given": {"peft_config": scenarios.LORA}, **METHODS[name]}
        found = scenarios.trained(tmp_path, scenarios.LAYOUTS["one"], **settings)
        return found["weights"] - found["start"]

    with caplog.at_level("INFO", "hf_mtl"):
        fast = run()
    assert "Fast path" in caplog.text
    monkeypatch.setattr(MultiTaskModel, "can_pack", False)
    assert toys.relative_error(fast, run()) < 1e-5
    assert "Slower" in caplog.text


def test_a_recipe_asks_for_lora_and_peft_reads_the_adapter(tmp_path, tiny_bert):
    toys.sentences().to_json(tmp_path / "rows.jsonl")
    task = {"name": "mood", "text": "text", "label": "mood", "train": "rows.jsonl"}
    recipe = {
        "model_name_or_path": tiny_bert,
        "tasks": [task],
        "peft_config": {"r": 3},
        "output_dir": str(tmp_path / "run"),
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"max_steps": 2, "learning_rate": 0.1, "use_cpu": True}))
    assert main(["train", str(tmp_path / "recipe.yaml")]) == 0
    theirs = PeftModel.from_pretrained(AutoModel.from_pretrained(tiny_bert), tmp_path / "run" / "adapter")
    ours = MultiTaskModel.from_pretrained(tmp_path / "run").backbone
    assert ours.peft_config["default"].r == 3
    ids = torch.tensor([[2, 7, 9, 3]])
    torch.testing.assert_close(theirs.eval()(input_ids=ids)[0], ours(input_ids=ids)[0])


NEW = len(toys.VOCABULARY)
NEXT = Task("next", kind="causal_lm", text="text")


def with_new_token(folder, family, task, options, *, resize=True, **config):
    words, model = toys.tokenizer(), toys.backbone(family, **config)
    words.add_tokens(["zebra"])
    if resize:
        model.resize_token_embeddings(NEW + 1)
    options = {"r": 2, "target_modules": "all-linear", **options}
    arguments = toys.arguments(folder, per_device_train_batch_size=7, weight_decay=0.0)
    return MultiTaskTrainer(model, arguments, None, ROWS, None, words, tasks=[task], peft_config=options)


@pytest.mark.parametrize(
    ("family", "task", "options", "config"),
    [
        ("bert", toys.four_tasks()[0], {"trainable_token_indices": [NEW]}, {}),
        ("bert", toys.four_tasks()[0], {"trainable_token_indices": [NEW]}, {"resize": False}),
        ("bert", toys.four_tasks()[0], {"modules_to_save": ["word_embeddings", "classifier"]}, {}),
        ("llama", NEXT, {"target_modules": ["q_proj", "embed_tokens"]}, {}),
        ("llama", NEXT, {"trainable_token_indices": [NEW]}, {}),
        ("llama", NEXT, {"modules_to_save": ["embed_tokens"]}, {}),
        ("llama", NEXT, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"tie_word_embeddings": False}),
        (
            "t5",
            Task("back", kind="seq2seq", text="text", label="text", metric="perplexity"),
            {"modules_to_save": ["shared"]},
            {},
        ),
        (
            "t5",
            Task("back", kind="seq2seq", text="text", label="text", metric="perplexity"),
            {"trainable_token_indices": [NEW]},
            {},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_an_added_token_is_trained_saved_and_exported(tmp_path, caplog, family, task, options, config):
    trainer = with_new_token(tmp_path / "run", family, task, options, **config)
    before = trainer.model.get_input_embeddings()(torch.tensor([NEW]))[0].detach()
    trainer.train()
    trainer.save_model()
    assert ("frozen" in caplog.text) == ("target_modules" in options)  # which leaves the output layer as it is
    reloaded = hf_mtl.pipeline(tmp_path / "run", "cpu")
    loss = hf_mtl.pipeline(trainer.model).evaluate(ROWS, task.name)["loss"]
    assert reloaded.evaluate(ROWS, task.name)["loss"] == pytest.approx(loss, abs=1e-6)

    (task,) = trainer.tasks
    stock = task.spec.auto_model.from_pretrained(reloaded.model.export(tmp_path / "out")[task.name])
    assert (stock.get_input_embeddings().weight[NEW] - before).norm() > 1e-4
    ids = torch.tensor([[2, 7, NEW, 9, 3]])
    inputs = {"input_ids": ids} | ({"labels": ids} if family == "t5" else {})
    torch.testing.assert_close(stock(**inputs).logits, trainer.model.head(task.name).with_backbone()(**inputs).logits)


@pytest.mark.parametrize("options", [{"trainable_token_indices": [NEW]}, {"modules_to_save": ["embed_tokens"]}])
def test_trained_tokens_survive_resuming_and_peft_reads_them(tmp_path, options):
    whole = with_new_token(tmp_path / "run", "llama", NEXT, options)
    whole.args.save_strategy, whole.args.save_steps = "steps", 2
    whole.train()
    whole.save_model()
    resumed = with_new_token(tmp_path / "again", "llama", NEXT, options)
    resumed.train(str(tmp_path / "run" / "checkpoint-2"))
    torch.testing.assert_close(toys.weights(resumed.model), toys.weights(whole.model))

    base = toys.backbone("llama")
    base.resize_token_embeddings(NEW + 1)
    theirs, ids = PeftModel.from_pretrained(base, tmp_path / "run" / "adapter"), torch.tensor([[2, 7, NEW, 3]])
    torch.testing.assert_close(theirs(input_ids=ids)[0], whole.model.backbone(input_ids=ids)[0])


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({}, f"trainable_token_indices: [{NEW}]"), ({"trainable_token_indices": [NEW]}, "'lm_head' to modules_to_save")],
)
def test_an_added_token_that_stays_frozen_is_reported(tmp_path, caplog, options, remedy):
    with_new_token(tmp_path, "llama", NEXT, options, tie_word_embeddings=False)
    assert "frozen, such as 'zebra'" in caplog.text and remedy in caplog.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rank": 2}, "option of peft_config: 'rank'"),
        ({"target_modules": ["absent"]}, "does not fit this model"),
        ({"r": "many"}, "peft_config"),
        ({"layers_pattern": "layer"}, "peft_config"),
        ({"modules_to_save": ["poler"]}, "module in modules_to_save: 'poler'"),
        (PrefixTuningConfig(), "Give a peft.LoraConfig"),
    ],
)
def test_mistakes(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        toys.trainer(tmp_path, given={"peft_config": config})
