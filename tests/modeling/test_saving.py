import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

import hf_mtl
from hf_mtl import MultiTaskModel, Task, UserError
from tests import reference, toys

STOCK_ONLY = """
import json, sys, transformers
sys.modules["hf_mtl"] = None
folder, rows = sys.argv[1], json.loads(sys.argv[2])
pairs = [{"text": a, "text_pair": b} for a, b in zip(rows["text"], rows["other"])]
def load(task, name, **options):
    return transformers.pipeline(task, f"{folder}/{name}", device="cpu", **options)
print(json.dumps({
    "mood": load("text-classification", "mood")(rows["text"]),
    "animals": load("text-classification", "animals", top_k=None)(rows["text"]),
    "size": load("text-classification", "size")(pairs),
    "tags": load("token-classification", "tags", ignore_labels=[])(rows["text"]),
}, default=float))
"""
RELOADED = """
import json, sys, hf_mtl
print(json.dumps(hf_mtl.pipeline(sys.argv[1], "cpu").predict(json.loads(sys.argv[2]))))
"""


def fresh_process(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True, check=True
    )
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trainer = toys.trainer(folder, model=toys.backbone(dropout=0.1), max_steps=10, learning_rate=1e-3)
    trainer.train()
    trainer.save_model()
    return trainer, folder


@pytest.mark.slow
def test_fresh_processes_give_the_trainers_predictions(run, tmp_path):
    trainer, folder = run
    rows = toys.sentences(6, seed=7)
    logits = {name: torch.from_numpy(values) for name, values in trainer.predict(rows).predictions.items()}
    words = [logits["tags"][row, : len(tokens)].softmax(-1).max(-1) for row, tokens in enumerate(rows["tokens"])]
    mood, animals = logits["mood"].softmax(-1).max(-1), logits["animals"].sigmoid()
    labels = {task.name: task.labels for task in trainer.tasks}
    table = json.dumps(rows.to_dict())

    reloaded = fresh_process(RELOADED, folder, table)
    assert reloaded["mood"][0] == [labels["mood"][index] for index in mood.indices]
    assert np.allclose(reloaded["mood"][1], mood.values, atol=1e-5)
    assert np.allclose(reloaded["size"][0], logits["size"][:, 0], atol=1e-5)
    assert np.allclose([list(scores.values()) for scores in reloaded["animals"][1]], animals, atol=1e-5)
    assert np.allclose(sum(reloaded["tags"][1], []), torch.cat([own.values for own in words]), atol=1e-5)  # noqa: RUF017

    MultiTaskModel.from_pretrained(folder).export(tmp_path)
    stock = fresh_process(STOCK_ONLY, tmp_path, table)
    assert [answer["label"] for answer in stock["mood"]] == reloaded["mood"][0]
    assert np.allclose([answer["score"] for answer in stock["mood"]], mood.values, atol=1e-5)
    assert np.allclose([answer["score"] for answer in stock["size"]], logits["size"][:, 0], atol=1e-5)
    for answers, scores in zip(stock["animals"], reloaded["animals"][1], strict=True):
        assert {answer["label"]: answer["score"] for answer in answers} == pytest.approx(scores, abs=1e-5)
    tags = [[token["entity"] for token in row if not token["word"].startswith("##")] for row in stock["tags"]]
    assert tags == reloaded["tags"][0]


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert", "albert", "gpt2", "t5"])
def test_reloads_and_exports_give_equal_logits(tmp_path, family):
    tasks = toys.four_tasks()[: 3 if family == "t5" else 4]  # T5's row head needs equally many end tokens in each row
    trainer = toys.trainer(tmp_path / "run", tasks, model=toys.backbone(family), max_steps=2)
    trainer.train()
    trainer.save_model()
    rows = toys.sentences(5)
    expected = trainer.predict(rows).predictions
    reloaded = MultiTaskModel.from_pretrained(tmp_path / "run")
    for name, stock in reference.stock_models(reloaded, tmp_path / "export").items():
        batch = reference.stock_batch(reloaded.task(name), rows, reloaded.tokenizer)
        labels = batch.pop("labels")
        if family in ("distilbert", "modernbert", "t5"):
            batch.pop("token_type_ids", None)
        logits, ours = stock(**batch).logits.detach(), expected[name]
        if name == "tags":
            logits, ours = logits[labels != -100], ours[ours[..., 0] != -100]
        assert np.allclose(logits, ours, atol=1e-4)


def test_the_format_version_is_recorded_and_checked(run, tmp_path):
    run[0].model.save_pretrained(tmp_path)
    manifest = json.loads((tmp_path / "hf_mtl.json").read_text())
    assert manifest["format_version"] == 2
    (tmp_path / "hf_mtl.json").write_text(json.dumps({**manifest, "format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        MultiTaskModel.from_pretrained(tmp_path)


def test_an_export_overwrites_nothing(run, tmp_path):
    (tmp_path / "size").mkdir()
    (tmp_path / "size" / "mine.txt").touch()
    with pytest.raises(UserError, match="already exists"):
        run[0].model.export(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["size"]


def test_the_pipeline_answers_all_tasks_on_a_text_in_one_pass(run):
    pipe = hf_mtl.pipeline(run[1], "cpu")
    passes = []
    pipe.model.backbone.register_forward_hook(lambda *_: passes.append(1))
    answers = pipe(["the cat saw a zebra", "good", ""])
    assert len(passes) == 1
    assert list(answers[0]) == ["mood", "tags", "animals"]
    assert answers[0]["tags"]["words"] == ["the", "cat", "saw", "a", "zebra"]
    assert [len(answer["tags"]["label"]) for answer in answers[:2]] == [5, 1]
    assert pipe("good")["mood"]["score"] == pytest.approx(answers[1]["mood"]["score"], abs=1e-6)
    assert pipe(("good", "big"))["size"] == pipe({"text": "good", "other": "big"})["size"]
    assert pipe([]) == []
    with pytest.raises(UserError, match="text_pair"):
        pipe("good", tasks=["size"])


def test_a_row_task_reads_the_same_tokens_beside_a_tagger(tmp_path):
    tasks = [Task("mood", text="text", label="mood"), Task("tags", text="text", label="tags")]
    rows = toys.sentences()
    pipe = hf_mtl.pipeline(toys.trainer(tmp_path, tasks, rows, max_length=8).model)
    together, alone = pipe.predict(rows), pipe.predict(rows, ["mood"])
    assert together["mood"][1] == pytest.approx(alone["mood"][1], abs=1e-5)
    assert [len(tags) for tags in together["tags"][0]] == [len(tags) for tags in rows["tags"]]


def test_no_model_swaps_in_kernels_from_the_hub(run, tiny_bert, tmp_path):
    """Since 5.27 at the latest, transformers loads every model so that it would, once it is on a GPU."""
    hidden = Task("hidden", kind="masked_lm", text="text")
    given = AutoModelForMaskedLM.from_pretrained(tiny_bert)
    models = [toys.trainer(tmp_path, [hidden], model=model).model for model in (tiny_bert, given)]
    stock = AutoModelForSequenceClassification.from_pretrained(tiny_bert)
    hf_mtl.MultiTaskTrainer(stock, toys.arguments(tmp_path), train_dataset=[{"input_ids": [2, 3], "labels": 0}])
    for model in (*models, stock, MultiTaskModel.from_pretrained(run[1])):
        assert not any(getattr(module, "use_kernels", False) for module in model.modules())
