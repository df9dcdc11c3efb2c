"""Awkward but ordinary files, from the command line to the exported model."""

import csv
import json
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from datasets import ClassLabel, Dataset, Features, Value
from seqeval.metrics import f1_score

import hf_mtl
from hf_mtl.data.tag_schemes import entities
from hf_mtl.recipe import Recipe, run
from tests import tokenizer_families, toys
from tests.cli.conftest import cli  # noqa: F401

SENTENCES = toys.sentences(48)
TEXTS, MOODS = list(SENTENCES["text"]), list(SENTENCES["mood"])
TAGGED = SENTENCES.select_columns(["tokens", "tags"]).to_list()


@pytest.fixture
def program(cli):  # noqa: F811
    return cli


@pytest.fixture
def train(program, tiny_bert):
    """Train briefly into the folder `out`, on all rows."""

    def command(*words, steps=2, out="out", model=tiny_bert, status=0):
        usual = ["--model_name_or_path", model, "--output_dir", out, "--max_steps", steps, "--learning_rate", 1e-2]
        return program("train", "--use_cpu", *usual, "--validation_share", 0, *words, status=status)

    return command


@pytest.fixture
def predict(program):
    def command(file, folder="out"):
        program("predict", folder, file, "--output", "answers.jsonl")
        return [json.loads(line) for line in Path("answers.jsonl").read_bytes().splitlines()]

    return command


def write_csv(name, **columns):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return name


def write_jsonl(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def results(folder="out"):
    return json.loads(Path(folder, "all_results.json").read_bytes())


def saved(folder="out"):
    return hf_mtl.MultiTaskModel.from_pretrained(folder)


def test_texts_and_labels_that_look_like_nothing_or_numbers(train, predict):
    cells = ["null", "NA", "None", "007", "7"] * 3
    write_csv("t.csv", text=cells, label=cells)
    Path("r.yaml").write_text("tasks: [{name: t, train: t.csv, labels: ['007', '7', NA, None, 'null']}]")
    train("r.yaml", steps=60)
    assert saved().tasks[0].labels == ["007", "7", "NA", "None", "null"]
    assert [(row["text"], row["t_prediction"]) for row in predict("t.csv")] == list(zip(cells, cells, strict=True))


def test_listed_scores_are_learned_by_a_head_with_one_output(train, program):
    write_csv("t.csv", text=TEXTS[:8], score=[1, 2.5, 3, 4.5, 5, 2, -9, -99])
    train("t.csv", status=2)
    Path("r.yaml").write_text("tasks: [{name: t, train: t.csv, kind: regression, labels: [-9, -99]}]")
    train("r.yaml")
    program("evaluate", "out", "t.csv")
    program("export", "out", "--output", "exported")
    assert transformers.AutoConfig.from_pretrained("exported/t").num_labels == 1
    assert "-99" not in Path("out/README.md").read_text()


@pytest.mark.parametrize("first_row", [True, False])
def test_a_private_row_never_names_a_column_or_a_class(train, first_row):
    rows = [f"{text},{mood}" for text, mood in zip(TEXTS, MOODS, strict=True)]
    note = "ring Bea Sample on 555 0199 about her order"
    lines = [f"{note},{MOODS[0]}", *rows] if first_row else ["text,label", *rows, f"hello,{note}"]
    Path("t.csv").write_text("\n".join(lines))
    train("t.csv", status=2)
    assert not [path for path in Path("out").rglob("*") if path.is_file() and b"Bea" in path.read_bytes()]


def test_an_unquoted_tsv_with_unmatched_quotes(train, predict):
    firsts = ['"The cat runs', 'a 5" dog', 'he said "good"', 'the end"', '"whole"', "plain"]
    rows = [[first, firsts[row - 1], str(row % 2)] for row, first in enumerate(firsts)]
    Path("t.tsv").write_text("".join("\t".join(row) + "\n" for row in [["sentence1", "sentence2", "label"], *rows]))
    train("t.tsv")
    assert saved().tasks[0].text_pair == "sentence2"
    assert [list(row.values())[:3] for row in predict("t.tsv")] == rows


def test_scores_stored_as_strings(train):
    for out, store in (("strings", str), ("numbers", float)):
        rows = [{"text": text, "label": store(row % 26 / 5)} for row, text in enumerate(TEXTS)]
        train(write_jsonl("t.jsonl", rows), out=out)
    assert saved("strings").tasks[0].kind == "regression"
    assert torch.equal(toys.weights(saved("strings")), toys.weights(saved("numbers")))


@pytest.mark.parametrize("pair", [(0.0, 1.0), (False, True), ("0.0", "1.0"), ("false", "true"), ("FALSE", "TRUE")])
def test_binary_labels_give_one_model_however_they_are_spelt(train, pair):
    for out, labels in (("plain", (0, 1)), ("other", pair)):
        rows = [{"text": text, "label": labels["good" in text]} for text in TEXTS]
        train(write_jsonl("t.jsonl", rows), out=out)
    assert saved("other").tasks[0].kind == "classification"
    assert torch.equal(toys.weights(saved("plain")), toys.weights(saved("other")))


@pytest.mark.parametrize("method", ["sum", "unit_norm"])
def test_blank_labels_give_no_gradient(program, tiny_bert, method):
    """The first two batches are blank for every task but `mood`, so they train as if it were alone."""
    late = dict.fromkeys(["tags", "animals", "size"])
    write_jsonl("t.jsonl", [row | late if number < 16 else row for number, row in enumerate(SENTENCES)])
    tasks = [{"name": name, "text": "text", "label": name, "train": "t.jsonl"} for name in ("mood", *late)]
    settings = {"model_name_or_path": tiny_bert, "train_sampling_strategy": "sequential", "validation_share": 0}
    settings |= {"gradient_method": method, "lr_scheduler_type": "constant", "optim": "sgd", "learning_rate": 0.1}
    settings |= {"per_device_train_batch_size": 8, "tune_thresholds": False, "load_best_model_at_end": False}
    Path("r.yaml").write_text(json.dumps({"tasks": tasks, **settings}))

    def trained(steps, **more):
        return run(Recipe.load("r.yaml").override(max_steps=steps, output_dir=f"out{steps}", **more))

    before, blank, (whole, metrics) = trained(1, learning_rate=0)[0].model, trained(2)[0].model, trained(6)
    for name in ("mood", *late):
        start = toys.weights(before.head(name))
        assert torch.equal(toys.weights(blank.head(name)), start) == (name in late)
        assert not torch.equal(toys.weights(whole.model.head(name)), start)
    assert toys.weights(whole.model).isfinite().all()
    assert 0 < metrics["train_loss"] < 100


def test_a_label_seen_only_in_validation(train):
    validation = write_csv("v.csv", text=["good", "bad", "fine", "good"], label=["good", "bad", "fine", "superb"])
    log = train(write_csv("t.csv", text=toys.MOODS * 4, label=toys.MOODS * 4), "--validation", validation, steps=40).err
    assert "v.csv, row 3 (counting from 0; line 5)" in log
    assert log.index("'superb'") < log.index("gradient_method:"), "it is named before training begins"
    assert results()["eval_t_accuracy"] == 0.75


def test_a_tag_seen_only_in_validation(train, predict):
    rows = [{"tokens": ["the", "cat", "saw", "dog"], "tags": ["O", "B-animal", "O", "B-pet"]}]
    log = train(write_jsonl("t.jsonl", TAGGED), "--validation", write_jsonl("v.jsonl", rows), steps=60).err
    assert log.index("'B-pet'") < log.index("gradient_method:")
    assert predict("v.jsonl")[0]["t_prediction"] == ["O", "B-animal", "O", "B-animal"]
    assert results()["eval_t_f1"] == 0.5


def test_evaluation_data_with_fewer_or_reordered_classes(train, program):
    train(write_csv("t.csv", text=toys.MOODS * 4, label=toys.MOODS * 4), steps=40)
    features = Features({"text": Value("string"), "label": ClassLabel(names=["good", "fine"])})
    Dataset.from_dict({"text": ["good", "fine"], "label": [0, 1]}, features).to_parquet("reordered.parquet")
    for file in ("reordered.parquet", write_csv("fewer.csv", text=["good"], label=["good"])):
        assert json.loads(program("evaluate", "out", file).out)["accuracy"] == 1


def test_class_label_columns_and_minus_one(train, program):
    names = ["good", "bad", "fine"]
    features = Features({"text": Value("string"), "label": ClassLabel(names=names)})
    rows = {"text": TEXTS, "label": [names.index(mood) for mood in MOODS]}
    padded = {"text": [*TEXTS, *TEXTS[:9]], "label": rows["label"] + [-1] * 9}
    for out, columns in (("plain", rows), ("out", padded)):
        Dataset.from_dict(columns, features).to_parquet("t.parquet")
        train("t.parquet", "--test", "t.parquet", out=out)
    assert torch.equal(toys.weights(saved("plain")), toys.weights(saved()))
    assert results()["test_t_accuracy"] == results("plain")["test_t_accuracy"]
    program("export", "out", "--output", "stock")
    assert transformers.AutoConfig.from_pretrained("stock/t").id2label == dict(enumerate(names))


@pytest.mark.parametrize("family", tokenizer_families.FAMILIES)
def test_empty_and_zero_width_words(train, predict, family):
    rows = [
        {
            "tokens": [gap, *row["tokens"][:1], gap, *row["tokens"][1:]],
            "tags": ["O", *row["tags"][:1], "O", *row["tags"][1:]],
        }
        for row, gap in zip(TAGGED, ["", "\u200b", " ", "\u00ad"] * 12, strict=True)
    ]
    train(write_jsonl("t.jsonl", rows), model=tokenizer_families.save_model(family, "base"), steps=100)
    for row in predict("t.jsonl"):
        for place, (tag, predicted) in enumerate(zip(row["tags"], row["t_prediction"], strict=True)):
            assert predicted == tag or place in (0, 2)


@pytest.mark.parametrize("family", tokenizer_families.FAMILIES)
def test_a_word_that_opens_with_a_bare_marker_is_tagged_there(train, predict, program, family):
    rows = [row | {"tokens": [word.replace("zebra", "yak") for word in row["tokens"]]} for row in TAGGED]
    train(write_jsonl("t.jsonl", rows), "--learning_rate", 0, model=tokenizer_families.save_model(family, "base"))
    program("export", "out", "--output", "stock")
    stock = transformers.pipeline("token-classification", "stock/t")
    for row in predict("t.jsonl"):
        inputs = stock.tokenizer(row["tokens"], is_split_into_words=True, return_tensors="pt")
        best = stock.model(**inputs).logits[0].argmax(1).tolist()
        firsts = [inputs.word_ids().index(word) for word in range(len(row["tokens"]))]
        assert row["t_prediction"] == [stock.model.config.id2label[best[token]] for token in firsts]


@pytest.mark.parametrize(
    ("family", "rare_word"),
    [
        *((family, "zebra") for family in tokenizer_families.FAMILIES),
        ("wordpiece", "yak"),
    ],
)
@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
def test_the_trainer_and_the_export_find_the_same_spans(train, predict, program, family, rare_word):
    rows = [row | {"tokens": [word.replace("zebra", rare_word) for word in row["tokens"]]} for row in TAGGED]
    # An untrained head's tags are arbitrary, so they differ unless both read the same token of each word.
    train(write_jsonl("t.jsonl", rows), "--learning_rate", 0, model=tokenizer_families.save_model(family, "base"))
    program("export", "out", "--output", "stock")
    stock = transformers.pipeline("token-classification", "stock/t", aggregation_strategy="first")
    spans = 0
    for row in predict("t.jsonl"):
        words, text = row["tokens"], " ".join(row["tokens"])
        assert len(row["t_prediction"]) == len(words)
        ours = [" ".join(words[start:stop]) for _, start, stop in sorted(entities(row["t_prediction"]))]
        assert [text[span["start"] : span["end"]].strip() for span in stock(text)] == ours
        spans += len(ours)
    assert spans > 20


def test_a_sentence_far_beyond_max_length(train, predict):
    words = [*["the", "big", "old"] * 99, "cat", "saw", "dog"]
    tags = [*["O"] * 297, "B-animal", "O", "B-animal"]
    missed = ["B-animal" if place == 200 else tag for place, tag in enumerate(tags)]
    test = write_jsonl("long.jsonl", [{"tokens": words, "tags": missed}])
    train(write_jsonl("t.jsonl", TAGGED), "--test", test, "--max_length", 32, steps=100)
    assert predict(test)[0]["t_prediction"] == tags
    assert results()["test_t_f1"] == pytest.approx(f1_score([missed], [tags])) == pytest.approx(0.8)


@pytest.mark.parametrize("flag", [None, "--validation", "--test"])
def test_unequal_numbers_of_words_and_tags(train, flag):
    uneven = write_jsonl("uneven.jsonl", [*TAGGED[:5], {"tokens": ["a", "cat"], "tags": ["O"]}, *TAGGED[5:]])
    said = train(*([write_jsonl("t.jsonl", TAGGED), flag] if flag else []), uneven, status=2).err
    assert "uneven.jsonl, row 5 (counting from 0; line 6)" in said
    assert "2 words but 1 tags" in said
    assert not Path("out").exists()


def test_the_best_mean_is_restored(train):
    """`early` is validated against what it is taught, so it is best at once, and `late` at the end."""
    texts = toys.MOODS * 4
    write_csv("early.csv", text=texts, label=texts)
    write_csv("against.csv", text=toys.MOODS, label=["good", "fine", "bad"])
    write_jsonl("late.jsonl", TAGGED)
    every = ["--eval_strategy", "steps", "--eval_steps", 2, "--save_steps", 2, "--load_best_model_at_end"]
    train("early.csv", "late.jsonl", "--validation", "against.csv", "late.jsonl", *every, steps=30)
    state = json.loads(Path("out/trainer_state.json").read_bytes())
    history = [entry for entry in state["log_history"] if "eval_score" in entry]
    early, late = (max(history, key=lambda entry: entry[key]) for key in ("eval_early_accuracy", "eval_late_f1"))
    best = max(history, key=lambda entry: entry["eval_early_accuracy"] + entry["eval_late_f1"])
    assert early["step"] != late["step"]
    assert best["step"] < 30
    assert results()["eval_score"] == pytest.approx((best["eval_early_accuracy"] + best["eval_late_f1"]) / 2)
    assert torch.equal(toys.weights(saved()), toys.weights(saved(f"out/checkpoint-{best['step']}")))


def test_yaml_words_numbers_and_duplicate_keys(program, tiny_bert):
    write_csv("t.csv", text=TEXTS, label=MOODS)
    recipe = f"model_name_or_path: {tiny_bert}\ntasks: [{{name: t, train: t.csv}}]\nmax_steps: 1\n"
    Path("r.yaml").write_text(recipe + "tuning_free_l2: off\nlearning_rate: 5e-5\n")
    assert "tuning_free_l2: off" in program("train", "r.yaml").err
    assert json.loads(Path("runs/r/training_args.json").read_bytes())["learning_rate"] == 5e-5
    Path("twice.yaml").write_text(recipe + "max_steps: 2\n")
    assert 'line 4: found duplicate key "max_steps"' in program("train", "twice.yaml", status=2).err


@pytest.mark.parametrize(
    ("stem", "name"), [("type", "type"), ("train", "train"), ("gender_bias", "gender_bias"), ("mes clés", "mes_clés")]
)
def test_any_task_name_trains_like_any_other(train, program, stem, name):
    for out, file in (("plain", "t.csv"), ("out", f"{stem}.csv")):
        train(write_csv(file, text=TEXTS, label=MOODS), "--test", file, "--weight_decay", 0.5, out=out)
    assert torch.equal(toys.weights(saved("plain")), toys.weights(saved()))
    assert results()[f"test_{name}_loss"] == results("plain")["test_t_loss"]
    program("export", "out", "--output", "stock")
    assert Path("stock", name, "config.json").is_file()


def test_a_name_that_leaves_its_folder_is_refused(train):
    write_csv("t.csv", text=TEXTS, label=MOODS)
    Path("r.yaml").write_text("tasks: [{name: ../x, train: t.csv}]")
    assert "'../x' cannot name a task" in train("r.yaml", status=2).err


def test_a_workbook_and_conll_columns_train_like_their_plain_forms(train):
    pd.DataFrame({"text": TEXTS, "label": MOODS}).to_excel("a.xlsx", index=False, startrow=2)
    lines = ["".join(f"{word} {tag}\n" for word, tag in zip(*row.values(), strict=True)) for row in TAGGED]
    Path("b.conll").write_text("\n".join(lines))
    train("a.xlsx", "b.conll")
    train(write_csv("a.csv", text=TEXTS, label=MOODS), write_jsonl("b.jsonl", TAGGED), out="plain")
    assert torch.equal(toys.weights(saved("plain")), toys.weights(saved()))
