import random
import string

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from hf_mtl import MultiTaskModel, Task
from hf_mtl.reporting.card import Record, write_multitask_card
from tests import toys
from tests.hub import cards


def read(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def test_cards_of_a_run_and_of_its_exports(tmp_path, monkeypatch):
    tasks, backbone = toys.four_tasks(), toys.backbone()
    backbone.config.name_or_path = "someone/tiny"
    train = toys.datasets(tasks, 12)
    train["mood"].info.description = "someone/moods (small, train)"
    train["tags"].info.download_checksums = {"hf://datasets/someone/tags@0a1b/train.parquet": {}}
    train["size"].info.description = str(tmp_path / "sizes (final).csv")
    given = {"eval_dataset": toys.datasets(tasks, 9, seed=7)}
    trainer = toys.trainer(tmp_path / "run", tasks, train, model=backbone, given=given, gradient_method="mgda")
    trainer.train()
    trainer.save_model()
    assert cards.scores(read(tmp_path / "run")) == {}

    metrics = trainer.evaluate() | trainer.predict({"mood": toys.sentences(7, seed=9)}).metrics
    trainer.evaluate({"mood": toys.sentences(5, seed=3)})  # not the validation data
    trainer.create_model_card(license="mit")
    card = read(tmp_path / "run")
    names = {"eval": "validation", "test": "test"}
    parts = {tuple(key.split("_", 2)): value for key, value in metrics.items() if key.count("_") > 1}
    expected = {(k[1], names[k[0]], k[2]): value for k, value in parts.items() if k[1] in train}
    assert cards.scores(card) == expected and len(expected) == 14
    data = ModelCard(card).data
    assert (data.base_model, data.datasets, data.license) == ("someone/tiny", ["someone/moods", "someone/tags"], "mit")
    assert "Sener and Koltun (2018)" in card and "| learning_rate | 0.01 |" in card and "bad, fine, good" in card
    assert str(tmp_path) not in card
    monkeypatch.chdir(tmp_path / "run")
    assert len(cards.run_snippet(card)["pipe"].tasks) == 4

    for name, folder in MultiTaskModel.from_pretrained(tmp_path / "run").export(tmp_path / "stock").items():
        assert cards.scores(read(folder)) == {key: value for key, value in expected.items() if key[0] == name}
        monkeypatch.chdir(folder)
        assert cards.run_snippet(read(folder))["model"].config.num_labels == len(trainer.model.task(name).labels or [0])


@pytest.mark.parametrize("best", [True, False])
def test_scores_are_those_of_the_saved_weights(tmp_path, best):
    steps = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    choice = {"load_best_model_at_end": best, "metric_for_best_model": "loss", "greater_is_better": True}  # so, step 1
    rows = toys.sentences(8)
    trainer = toys.trainer(tmp_path, toys.four_tasks()[:1], rows, given={"eval_dataset": rows}, **steps, **choice)
    trainer.train()
    trainer.save_model()
    first, last = (entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
    assert first > last
    assert cards.scores(read(tmp_path))["mood", "validation", "loss"] == (first if best else last)

    trainer.args.eval_strategy, trainer.args.save_strategy, trainer.args.load_best_model_at_end = "no", "no", False
    trainer.args.overwrite_output_dir = True
    trainer.train()
    trainer.save_model()
    assert cards.scores(read(tmp_path)) == {}


def test_a_written_or_edited_readme_stays(tmp_path):
    tasks = [Task("mood", kind="classification", text="text", labels=["a", "b"])]
    write_multitask_card(tmp_path, Record(), tasks)
    write_multitask_card(tmp_path, Record(name="Second"), tasks)
    assert "# Second" in read(tmp_path)
    for mine in (read(tmp_path).replace("Second", "Edited"), read(tmp_path) + "More.", "My notes", ""):
        (tmp_path / "README.md").write_text(mine, encoding="utf-8")
        write_multitask_card(tmp_path, Record(), tasks)
        assert read(tmp_path) == mine


def test_names_stay_text(tmp_path):
    rng = random.Random(0)
    labels = ["<script>x</script>", "[a](http://b.c)", "![i](u)", "a|b", "```", "__x__", "&amp;", "\\", "a\n# b"]
    labels += {"".join(rng.choices(string.punctuation + "ab__", k=6)) for _ in range(150)}
    tasks = [Task(name, kind="classification", text="<b>", labels=labels) for name in ("no", "_x_", "1_0")]
    write_multitask_card(tmp_path, Record(scores={task.name: {"test": {"f1": 1e-05}} for task in tasks}), tasks)
    assert cards.scores(read(tmp_path)) == {(task.name, "test", "f1"): 1e-05 for task in tasks}
    tokens = (
        MarkdownIt().enable(["table", "strikethrough"]).parse(ModelCard(read(tmp_path)).text.partition("## Tasks")[2])
    )
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert {", ".join(labels).replace("\n", " "), "_x_", "<b>"} <= {child.content for child in inline}
