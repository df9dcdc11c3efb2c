"""Uploads and downloads through the real client. Run them with `python -m tests.hub`, which starts the stand-in."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from transformers import AutoModelForSequenceClassification, TrainingArguments

import hf_mtl
from hf_mtl import MultiTaskModel, MultiTaskTrainer, Task, UserError
from hf_mtl.cli import main
from tests import custom_code, toys
from tests.hub import cards, stand_in

hub = stand_in.running
assert hub.url == constants.ENDPOINT

STOCK = ["README.md", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
WHOLE = sorted([*STOCK, "heads.safetensors", "hf_mtl.json", "hf_mtl_card.json"])
TEXTS = ["a good cat", "the bad dog runs"]
QUIET = {"max_steps": 2, "use_cpu": True, "disable_tqdm": True}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "refuses_commits", False)
    hub.commits.clear()


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_bert):
    """A finished run, among files that must stay behind."""
    folder = tmp_path_factory.mktemp("run")
    trainer = toys.trainer(folder, toys.four_tasks()[:2], model=tiny_bert, max_steps=1, save_strategy="epoch")
    trainer.train()
    trainer.model.task("mood").metric = str(folder / "metric.py")
    trainer.save_model()
    trainer.save_state()
    for name in ("suspects.csv", "predictions.jsonl", "report.html", "model-rows.json", "vocab.txt", "metric.py"):
        (folder / name).write_text("private")
    return folder


def command(*words):
    return main([str(word) for word in words])


def assert_no_paths(repo, folder):
    assert [name for name, content in hub.files(repo).items() if str(folder.parent).encode() in content] == []


def test_a_run_goes_up_and_comes_back(run):
    assert command("push", run, "whole") == 0
    assert sorted(hub.files("me/whole")) == WHOLE
    assert_no_paths("me/whole", run)
    card = hub.files("me/whole")["README.md"].decode()
    assert ModelCard(card).data.base_model is None and '"me/whole"' in card
    assert cards.run_snippet(card)["pipe"](TEXTS) == hf_mtl.pipeline(run)(TEXTS)


def test_revision_and_token_reach_every_loader(run, monkeypatch, capsys):
    local = MultiTaskModel.from_pretrained(run)
    local.push_to_hub("me/secret", private=True, revision="v2")
    assert hub.files("me/secret") == {} and sorted(hub.files("me/secret", "v2")) == WHOLE
    cards.run_snippet(hub.files("me/secret", "v2")["README.md"].decode())
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UserError, match="give a token"):
        hf_mtl.pipeline("me/secret", revision="v2", cache_dir="cold")
    access = {"revision": "v2", "token": stand_in.TOKEN}
    options = {**access, "cache_dir": "cold"}
    trainer = toys.trainer("out", toys.four_tasks()[:1], model="me/secret", model_init_kwargs=options)
    assert torch.equal(toys.weights(trainer.model), toys.weights(local))

    flags = [f"--{name}={value}" for name, value in access.items()]
    toys.sentences(6).to_json("rows.jsonl")
    assert command("predict", "me/secret", "rows.jsonl", "--output", "answers.jsonl", *flags) == 0
    assert "mood_prediction" in Path("answers.jsonl").read_text()
    assert command("export", "me/secret", "--output", "stock", *flags) == 0
    assert command("evaluate", "me/secret", "rows.jsonl", "--task", "mood", *flags) == 0
    assert "eval_mood_accuracy" in capsys.readouterr().out


def test_each_export_gets_a_repository(run):
    assert command("push", run, "me/bot", "--exports") == 0
    assert [(repo, files) for repo, _, files in hub.commits] == [("me/bot-mood", STOCK), ("me/bot-tags", STOCK)]
    assert_no_paths("me/bot-mood", run)
    used = cards.run_snippet(hub.files("me/bot-mood")["README.md"].decode())
    score = used["model"](**used["inputs"]).logits.softmax(-1).max().item()
    assert score == pytest.approx(hf_mtl.pipeline(run)("An example sentence.")["mood"]["score"], abs=1e-5)
    with pytest.raises(UserError, match="Load it with transformers"):
        hf_mtl.pipeline("me/bot-mood")
    trainer = toys.trainer("out", toys.four_tasks()[:1], model="me/bot-mood")
    trainer.save_model()
    assert ModelCard.load("out/README.md").data.base_model == "me/bot-mood"


def test_a_failed_upload_loses_nothing_and_its_advice_works(tiny_bert, capsys):
    toys.sentences(12).select_columns(["text", "mood"]).to_json("mood.jsonl")
    hub.refuses_commits = True
    settings = ["--model_name_or_path", tiny_bert, "--max_steps", 1, "--use_cpu", "--output_dir", "my run"]
    target = ["--push_to_hub", "--hub_model_id", "me/retried", "--hub_revision", "v1"]
    assert command("train", "mood.jsonl", "--test", "mood.jsonl", *settings, *target) == 2
    assert hub.files("me/retried", "v1") == {}
    advice = capsys.readouterr().err.rpartition("run: hf-mtl ")[2]
    hub.refuses_commits = False
    assert main(shlex.split(advice)) == 0
    scores = cards.scores(hub.files("me/retried", "v1")["README.md"].decode())
    assert scores["mood", "test", "loss"] == json.loads(Path("my run/all_results.json").read_text())["test_mood_loss"]


def test_mistakes_are_refused_before_training(monkeypatch):
    def build(**settings):
        return toys.trainer("refused", toys.four_tasks()[:1], push_to_hub=True, **settings)

    with pytest.raises(UserError, match="hub_strategy"):
        build(hub_strategy="checkpoint")
    with pytest.raises(UserError, match="cannot name a Hub repository"):
        build(hub_model_id="a/b/c")
    trainer = build(hub_token="hf_wrong")
    with pytest.raises(UserError, match="token may write"):
        trainer.train()
    assert trainer.state.global_step == 0
    with pytest.raises(UserError, match="blocking"):
        build().push_to_hub(blocking=False)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UserError, match="hf auth login"):
        build()
    assert "me/refused" not in hub.branches


def stock_trainer(model, name, peft_config=None, **settings):
    tokenizer = toys.tokenizer()
    rows = toys.sentences(8).map(lambda row: {**tokenizer(row["text"]), "label": toys.MOODS.index(row["mood"])})
    stock = AutoModelForSequenceClassification.from_pretrained(model, num_labels=3)
    args = TrainingArguments(name, save_steps=1, push_to_hub=True, **QUIET, **settings)
    return MultiTaskTrainer(stock, args, None, rows, rows, tokenizer, peft_config=peft_config)


def test_a_stock_script(tiny_bert, tmp_path):
    trainer = stock_trainer(tiny_bert, "stock", hub_private_repo=True)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    trainer.push_to_hub(finetuned_from=tiny_bert, tasks="text-classification", language="en")
    messages = ["Training in progress, step 1", "Training in progress, step 2", "End of training"]
    assert hub.commits == [("me/stock", message, STOCK) for message in messages] and "me/stock" in hub.private
    assert_no_paths("me/stock", tmp_path)
    card = hub.files("me/stock")["README.md"].decode()
    assert cards.scores(card) == {("task", "validation", "loss"): loss}
    assert torch.equal(toys.weights(cards.run_snippet(card)["model"]), toys.weights(trainer.model))


def test_adapters(tiny_bert, tmp_path):
    pytest.importorskip("peft")
    trainer = stock_trainer(tiny_bert, "lora", {"r": 2}, hub_strategy="end")
    trainer.train()
    trainer.save_model()
    files = ["README.md", "adapter_config.json", "adapter_model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    assert hub.commits == [("me/lora", "Model save", files)]
    assert_no_paths("me/lora", tmp_path)
    assert cards.run_snippet(Path("lora/README.md").read_text().replace('"."', '"lora"'))["model"].num_labels == 3

    trainer = toys.trainer("heads", toys.four_tasks()[:1], model=tiny_bert, given={"peft_config": {"r": 2}})
    trainer.train()
    trainer.push_to_hub()
    assert sorted(hub.files("me/heads")) == sorted([*WHOLE, *(f"adapter/{name}" for name in files[1:3])])
    assert_no_paths("me/heads", tmp_path)
    assert hf_mtl.pipeline("me/heads")(TEXTS) == hf_mtl.pipeline(trainer.model)(TEXTS)


def test_only_stale_model_files_leave_a_repository(run):
    theirs = {"README.md": b"Written on the Hub", "notes.txt": b"kept"}
    hub.branches["me/used"] = {"main": {**theirs, "added_tokens.json": b"{}", "model-00001-of-00002.safetensors": b""}}
    assert command("push", run, "me/used") == 0
    assert sorted(hub.files("me/used")) == sorted([*WHOLE, "notes.txt"])
    assert theirs.items() <= hub.files("me/used").items()


def test_private_means_private(run, tiny_bert, capsys):
    for repo in ("me/open", "me/open-tags"):
        hub.branches[repo] = {"main": {}}
    for flags in ([], ["--branch", "v1"], ["--exports"]):
        assert command("push", run, "me/open", "--private", *flags) == 2
        assert "is public" in (message := capsys.readouterr().err) and "try again" not in message
    with pytest.raises(UserError, match="is public"):
        MultiTaskModel.from_pretrained(run).push_to_hub("me/open", private=True)
    trainer = stock_trainer(tiny_bert, "open", hub_private_repo=True)
    with pytest.raises(UserError, match="is public"):
        trainer.train()
    assert trainer.state.global_step == 0 and hub.commits == [] and hub.branches["me/open"] == {"main": {}}
    assert [command("push", run, "me/closed", "--private") for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("stock", [False, True])
def test_nothing_of_a_replaced_run_and_no_token_is_uploaded(tiny_bert, stock):
    name = f"replaced-{stock}"
    for lora in ({"r": 2}, None):
        if stock:
            trainer = stock_trainer(tiny_bert, name, lora, hub_strategy="end", hub_token=stand_in.TOKEN)
        else:
            access = {"hub_token": stand_in.TOKEN, "model_init_kwargs": {"token": stand_in.TOKEN}}
            trainer = toys.trainer(name, toys.four_tasks()[:1], model=tiny_bert, given={"peft_config": lora}, **access)
        trainer.args.overwrite_output_dir = True
        trainer.train()
        trainer.push_to_hub()
    assert sorted(hub.files(f"me/{name}")) == (STOCK if stock else WHOLE)
    assert not any(stand_in.TOKEN.encode() in content for content in hub.files(f"me/{name}").values())


def test_a_damaged_run_is_not_uploaded(run, capsys):
    weights = shutil.copytree(run, Path("copy")) / "heads.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes([1, 2, 3, 4]))
    assert command("push", "copy", "me/damaged") == 2
    assert "heads.safetensors" in capsys.readouterr().err and "me/damaged" not in hub.branches


def test_a_backbones_code_goes_up_and_comes_down_on_request():
    trainer = custom_code.trainer(Path("base"), "coded")
    trainer.push_to_hub()
    assert sorted(hub.files("me/coded")) == sorted([*WHOLE, "negated.py", "factor.py"])
    with pytest.raises(UserError, match="trust_remote_code"):
        hf_mtl.pipeline("me/coded")
    assert not any(name.endswith(".py") for _, name in hub.downloads)
    assert hf_mtl.pipeline("me/coded", trust_remote_code=True)(TEXTS) == hf_mtl.pipeline(trainer.model)(TEXTS)


def test_a_run_from_the_hub_runs_no_code(run):
    assert command("push", run, "me/foreign") == 0
    files = hub.files("me/foreign")
    files |= {"hf_mtl.json": (run / "hf_mtl.json").read_bytes(), "metric.py": b"", "pytorch_model.bin": b""}
    assert MultiTaskModel.from_pretrained(run).task("mood").metric.endswith("metric.py")
    assert MultiTaskModel.from_pretrained("me/foreign").task("mood").metric is None
    assert {name for repo, name in hub.downloads if repo == "me/foreign"} <= set(WHOLE)
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"attn_implementation": "me/kernel"}).encode()
    with pytest.raises(UserError, match="remote code"):
        hf_mtl.pipeline("me/foreign")


def test_pickled_weights_need_consent():
    backbone, tasks = toys.backbone(), [Task("mood", label="mood", text="text")]
    backbone.config.save_pretrained("pickled")
    torch.save(backbone.state_dict(), "pickled/pytorch_model.bin")
    with pytest.raises(UserError, match="use_safetensors"):
        toys.trainer("out", tasks, model="pickled")
    trainer = toys.trainer("out", tasks, model="pickled", model_init_kwargs={"use_safetensors": False})
    assert torch.equal(toys.weights(trainer.model.backbone), toys.weights(backbone))
