"""Runs the scripts in examples/ for two steps, on a tiny random model and a few of their rows."""

import re
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict
from transformers import Trainer, TrainingArguments

from tests import toys

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(tiny_bert, tmp_path, monkeypatch):
    finish = TrainingArguments.__post_init__

    def briefly(args):
        args.max_steps, args.use_cpu, args.disable_tqdm, args.optim = 2, True, True, "sgd"
        args.learning_rate, args.save_strategy = 0.1, "no"
        finish(args)

    def some_rows(kind, data_files):
        cache = str(tmp_path / "cache")
        whole = {split: Dataset.from_json(path, cache_dir=cache) for split, path in data_files.items()}
        return DatasetDict(dict.fromkeys(whole, whole["test"].select(range(40))))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(TrainingArguments, "__post_init__", briefly)
    monkeypatch.setattr("datasets.load_dataset", some_rows)

    def run(code, **variables):
        exec(re.sub(r"(?m)^NAME = .*", f"NAME = {tiny_bert!r}", code), variables := {"__name__": "script", **variables})
        return variables["trainer"]

    return run


@pytest.mark.parametrize(("name", "auxiliary"), [("two_heads", "card"), ("contrastive", "contrastive")])
def test_an_example_runs(run, name, auxiliary):
    scores = run((ROOT / "examples" / f"{name}.py").read_text()).state.log_history[-1]
    assert scores["eval_loss"] == scores["eval_intent_loss"] and scores[f"eval_{auxiliary}_loss"] > 0
    assert 0 <= scores["eval_intent_accuracy"] <= 1


def test_five_changed_lines_move_a_script_over(run):
    """Undoing the manual's diff gives a script for `Trainer`, whose update `sum` repeats."""
    after = before = (ROOT / "examples/two_heads.py").read_text()
    diff = re.search(r"```diff\n(.*?)```", (ROOT / "docs/own-model.md").read_text(), re.S)[1]
    changes = re.findall(r"(?m)^(?:-(.*\n))?\+(.*\n)", diff)
    assert len(changes) == 5
    for old, new in changes:
        assert new in before
        before = before.replace(new, old)
    assert "import MultiTask" not in before
    stock, ours = run(before, Trainer=Trainer), run(after.replace('"projection"', '"sum"'))
    assert type(stock) is Trainer
    assert (toys.weights(ours.model) - toys.weights(stock.model)).abs().max() < 1e-6
