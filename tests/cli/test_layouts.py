"""Bare files of the kinds that lay out their own rows, from `check` to the cards' snippets."""

import json
import re

import pytest

from hf_mtl import pipeline
from tests import layouts, toys
from tests.hub import cards

QUICK = ("--max_steps", 1, "--max_length", 24, "--use_cpu", "--save_strategy", "no")


def use(cli, tmp_path, monkeypatch, file, family, *flags):
    """Returns the saved task, and its predictions for the training file."""
    cli("train", file, "--model_name_or_path", layouts.checkpoint(tmp_path, family), *QUICK, *flags)
    run = tmp_path / "runs" / file.stem
    cli("predict", run, file, "--output", "out.jsonl")
    cli("export", run, "--output", "stock")
    assert f"eval_{file.stem}_loss" in json.loads((run / "all_results.json").read_text())  # on held-out rows
    assert json.loads(cli("evaluate", run, file).out)["loss"] > 0
    for folder in (run, tmp_path / "stock" / file.stem):
        monkeypatch.chdir(folder)
        card = (folder / "README.md").read_text()
        assert "print(" in card
        cards.run_snippet(card)
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    return pipeline(run, "cpu"), [json.loads(line)[f"{file.stem}_prediction"] for line in lines]


@pytest.mark.parametrize(
    "name", ["choices.csv", "answers.csv", "pairs.jsonl", "chat.jsonl", "chat.csv", "instructions.csv"]
)
def test_a_bare_file_is_trained_on_and_answered(cli, tmp_path, monkeypatch, name):
    layout = name.partition(".")[0]
    (kind, family, _), rows = layouts.LAYOUTS[layout], layouts.rows(layout)
    prefix = ("--prefix", 'say "```\n') * (kind == "seq2seq")
    pipe, predictions = use(cli, tmp_path, monkeypatch, layouts.write(tmp_path / name, rows), family, *prefix)
    assert pipe.tasks[0].kind == kind
    assert predictions == [answer[layout]["label"] for answer in pipe(rows)]


@pytest.mark.parametrize(("kind", "family"), [("masked_lm", "bert"), ("causal_lm", "gpt2")])
def test_a_text_file_needs_only_its_kind(cli, tiny_bert, tmp_path, monkeypatch, kind, family):
    file = tmp_path / "plain.txt"
    file.write_text("\n\n".join(toys.sentences(20)["text"]))
    assert "causal_lm or masked_lm" in cli("check", file, "--model_name_or_path", tiny_bert, status=2).err
    pipe, predictions = use(cli, tmp_path, monkeypatch, file, family, "--kind", kind, "--validation_share", 0.5)
    assert (pipe.tasks[0].kind, len(predictions)) == (kind, 39)


def test_check_counts_choices_and_cut_answers(cli, tmp_path):
    def check(rows, family):
        model = layouts.checkpoint(tmp_path, family)
        return cli("check", layouts.write(tmp_path / "a.jsonl", rows), "--model_name_or_path", model, *QUICK).out

    assert len(re.findall(r"'[012]' +8\n", check(layouts.rows("choices"), "bert"))) == 3
    # [CLS], a prompt of 2 or 3 tokens, 20 of the answer and the end token: 24 or 25.
    rows = [{"instruction": f"{row} cat", "input": "a" * (row < 2), "output": "dog " * 20} for row in range(8)]
    report = check(rows, "gpt2")
    assert re.search(r"truncated at 24 tokens +25.0%", report) and "no text" not in report


def test_drop_leaves_the_other_tasks_as_they_were(cli, saved_run, tmp_path):
    cli("drop", saved_run, "--task", "mood", "--output", "less")
    assert pipeline("less", "cpu")("a good film") == pipeline(saved_run, "cpu")("a good film", ["slots"])
    assert "already exists" in cli("drop", saved_run, "--task", "mood", "--output", saved_run, status=2).err
    assert "only task" in cli("drop", "less", "--task", "slots", "--output", "none", status=2).err
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("command", ["check", "train"])
def test_a_fault_in_the_test_answers_is_found_before_training(cli, tmp_path, command):
    train = layouts.write(tmp_path / "a.jsonl", layouts.rows("answers"))
    test = layouts.write(tmp_path / "b.jsonl", [{"question": "who", "context": "a cat", "answers": "dog"}])
    model = layouts.checkpoint(tmp_path, "bert")
    error = cli(command, train, "--test", test, "--model_name_or_path", model, *QUICK, status=2).err
    assert "b.jsonl, row 0" in error and not list(tmp_path.glob("runs/*/*.safetensors"))


def test_choices_without_a_label_are_refused(cli, tiny_bert, tmp_path):
    file = layouts.write(tmp_path / "a.jsonl", [row | {"label": -1} for row in layouts.rows("choices")])
    assert "no row has a label" in cli("check", file, "--model_name_or_path", tiny_bert, status=2).err
