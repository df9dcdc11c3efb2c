"""Training on streams, against the same rows in a `Dataset`."""

import gzip
import json
from functools import partial
from itertools import islice

import datasets
import pytest
import torch
from datasets import ClassLabel, IterableDataset
from datasets.distributed import split_dataset_by_node
from transformers import Trainer, TrainingArguments

from hf_mtl import MultiTaskModel, Task, UserError
from hf_mtl.analysis.trials import Trials
from hf_mtl.batching.blocks import BlockStream
from hf_mtl.data import streaming
from hf_mtl.recipe import Recipe, check, run
from hf_mtl.sampling import SAMPLERS
from tests import layouts, own_losses, toys
from tests.modeling import test_kinds
from tests.training import test_named_losses as named_losses
from tests.training import test_stock_scripts as stock_scripts

BLOCK = 12
ROWS = toys.sentences(53).select_columns(["text", "mood", "size"])
MOOD, SIZE = Task("mood", text="text", label="mood"), Task("size", text="text", label="size")
QUICK = {"per_device_train_batch_size": 5, "static_shapes": False}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_ROWS", BLOCK)


def generated(rows=ROWS):
    return IterableDataset.from_generator(lambda: iter(rows))


class TorchStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def build(folder, train, tasks=(MOOD,), **settings):
    model = toys.backbone(num_hidden_layers=1, dropout=settings.pop("dropout", 0.0))
    return toys.trainer(folder, list(tasks), train, model=model, **QUICK | settings)


def texts(trainer, steps):
    loader, _ = trainer.setup.plan()
    return [ids for _ in range(steps) for ids in drawn(loader)]


def drawn(loader):
    [[batch]] = loader.draw({"mood": 1})
    return [tuple(ids.tolist()) for ids in torch.from_numpy(batch.rows.input_ids).split(batch.rows.lengths.tolist())]


def written(folder, name):
    path = folder / name
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode()))
    else:
        {".csv": partial(ROWS.to_csv, index=False), ".parquet": ROWS.to_parquet, "": ROWS.save_to_disk}[path.suffix](
            path
        )
    return path


SOURCES = {
    "generator": lambda folder: generated(),
    "arrow": lambda folder: ROWS.to_iterable_dataset(3),
    "filtered": lambda folder: (
        ROWS.to_iterable_dataset().filter(lambda row: True).map(dict, batched=True, batch_size=7)
    ),
    "torch": lambda folder: TorchStream(),
    **{name: partial(written, name=name) for name in ("a.csv", "a.jsonl.gz", "a.parquet", "folder")},
}
SHUFFLED = {
    "buffer": lambda folder: generated().shuffle(0, buffer_size=20),
    "shards": lambda folder: ROWS.to_iterable_dataset(4).shuffle(0, buffer_size=8),
    "mixed": lambda folder: datasets.interleave_datasets([generated(), generated()], [0.3, 0.7], seed=1),
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_epoch_has_every_row_once(tmp_path, name):
    expected = [tuple(ids) for ids in toys.tokenizer()(list(ROWS["text"]))["input_ids"]]
    trainer = build(tmp_path / "run", SOURCES[name](tmp_path), streaming=True)
    first, second = (epoch := texts(trainer, 22))[:53], epoch[53:106]
    assert sorted(first) == sorted(second) == sorted(expected) and expected != first != second
    trainer.args.train_sampling_strategy = "sequential"
    assert texts(trainer, 22)[:106] == 2 * expected


@pytest.mark.parametrize("name", SOURCES | SHUFFLED)
def test_the_rows_go_on_from_any_state_again_and_again(tmp_path, caplog, name):
    trainer = build(tmp_path / "run", (SOURCES | SHUFFLED)[name](tmp_path), streaming=True)
    expected, found, state = texts(trainer, 18), [], {"cursors": [None]}
    with caplog.at_level("INFO", "hf_mtl"):
        for _ in range(6):
            loader, _ = trainer.setup.plan()
            loader.load_state_dict(json.loads(json.dumps(state)))
            found += [ids for _ in range(3) for ids in drawn(loader)]
            state = loader.state_dict()
    assert found == expected
    if name in ("generator", "arrow", "filtered", "folder", "buffer"):  # all but the last have an exact state
        assert ("rows again" in caplog.text) == (name == "buffer")


def test_a_stream_gives_the_update_of_its_rows(tmp_path):
    rows = toys.sentences(31).add_column("w", [number % 3 for number in range(31)])
    tasks = [*toys.four_tasks(["size"]), Task("weighed", text="other", label="mood", row_weight="w")]
    tasks[2].labels = toys.ANIMALS
    found = []
    for data in (rows, rows.to_iterable_dataset()):
        trainer = build(
            tmp_path, data, tasks, train_sampling_strategy="sequential", gradient_method="projection", max_steps=8
        )
        for head in trainer.model.heads.modules():  # which start at the average of the rows read so far
            getattr(getattr(head, "classifier", None), "bias", torch.zeros(1)).data.zero_()
        trainer.train()
        found.append(toys.weights(trainer.model))
        assert len(trainer.setup.sources) == 4
    assert torch.equal(*found)


@pytest.mark.parametrize(("family", "name"), [("bert", "hidden"), ("bert", "choice"), ("llama", "reply")])
def test_other_kinds_resume_exactly(tmp_path, family, name):
    def trained(**train):
        args = toys.arguments(tmp_path, max_length=48, max_steps=6, save_strategy="steps", save_steps=3, **QUICK)
        data, tokenizer = generated(test_kinds.data(name, 25, 0)), test_kinds.tokenizer(family)
        trainer = toys.MultiTaskTrainer(
            toys.backbone(family), args, None, data, None, tokenizer, tasks=[test_kinds.TASKS[name]]
        )
        trainer.train(**train)
        return toys.weights(trainer.model)

    assert torch.equal(trained(), trained(resume_from_checkpoint=str(tmp_path / "checkpoint-3")))


OPTIONS = {"fixed": {"shares": {"mood": 1, "size": 2}}, "exp3": {"signal": "self_prediction_gain"}}
OPTIONS |= {name: {"sizes": {"mood": 100}} for name in ("proportional", "temperature")}
NOISE = {"noise_method": "masking", "trusted_finish": {"epochs": 1, "batch_size": 3}}


@pytest.mark.parametrize("name", [*SAMPLERS, "masking"])
@pytest.mark.every_third
def test_every_sampler_resumes_exactly(tmp_path, name):
    settings = {"sampler": {"name": name, **OPTIONS.get(name, {})}}
    if name == "masking":
        settings = NOISE | {"given": {"trusted_dataset": {"mood": toys.sentences(9, 4)}}}
    tasks = [MOOD, Task("size", text="text", label="size", role="auxiliary" if name == "flad" else "primary")]

    def trained(checkpoint=None):
        saving = {"save_strategy": "no" if checkpoint else "steps", "save_steps": 4}
        trainer = build(
            tmp_path, {"mood": generated(), "size": ROWS}, tasks, dropout=0.1, max_steps=7, **saving | settings
        )
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        return toys.weights(trainer.model)

    unbroken = trained()
    for checkpoint in ["checkpoint-4", "checkpoint-8"][: 1 + (name == "masking")]:
        assert torch.equal(trained(checkpoint), unbroken)


def test_trusted_rows_do_not_stop_the_stream(tmp_path):
    trainer = build(tmp_path, generated(), given={"trusted_dataset": ROWS.take(6)}, noise_method="masking", max_steps=6)
    trainer.train()
    assert trainer.run.loader.state_dict()["cursors"][0]["block"]["row"] == 2 * BLOCK


def test_an_endless_stream_is_read_no_further_than_needed(tmp_path):
    read = []

    def endless():
        while True:
            read.append(1)
            yield ROWS[len(read) % 53]

    class Endless:
        __iter__ = staticmethod(endless)

    trainer = build(tmp_path, {"mood": Endless(), "size": generated()}, [MOOD, SIZE], gradient_method="auto")
    read.clear()
    loader, methods = trainer.setup.plan()
    assert methods.planner.sampler.name == "uniform"
    for _ in range(24):
        drawn(loader)
    assert (
        len(read) == 120 and isinstance(loader.streams[0], BlockStream) and len(loader.streams[0].window) <= 2 * BLOCK
    )


def failing():
    yield from islice(ROWS, 40)
    raise ConnectionError("reset by peer")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (failing, "Task 'mood': the stream failed after 36 rows, with ConnectionError: reset by peer"),
        (lambda: [*ROWS.take(40), {"text": "a", "mood": "sad"}], r"Task 'mood': .* row 40 .* label 'sad' is not among"),
        (lambda: [*ROWS.take(36), {"text": "a", "mood": ["good"]}], r"row 36 .*Task 'mood'"),
    ],
)
def test_a_later_failure_names_the_task_and_leaves_a_checkpoint(tmp_path, rows, message):
    settings = {"max_steps": 9, "save_strategy": "steps", "save_steps": 3, "save_total_limit": 1}
    with pytest.raises(UserError, match=message):
        build(tmp_path / "run", IterableDataset.from_generator(lambda: iter(rows())), **settings).train()
    MultiTaskModel.from_pretrained(tmp_path / "run" / "checkpoint-6")
    if rows is failing:
        changed = generated([*ROWS.take(24), *ROWS.take(20)])
        with pytest.raises(UserError, match=r"Task 'mood': cannot resume.* after its first 24"):
            build(tmp_path / "run", changed, **settings).train(True)
        resumed, unbroken = (build(tmp_path / name, generated(), **settings) for name in ("run", "other"))
        resumed.train(True), unbroken.train()
        assert torch.equal(toys.weights(resumed.model), toys.weights(unbroken.model))


def test_a_broken_line_of_a_file_is_named(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join([*map(json.dumps, ROWS.take(30)), '{"text": ', *map(json.dumps, ROWS)]))
    with pytest.raises(UserError, match=r"Task 'mood': .*a.jsonl, line 31, character 9: invalid JSON"):
        texts(build(tmp_path / "run", path, streaming=True), 6)


def test_a_file_of_indented_json_is_told_from_a_broken_one(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(list(ROWS), indent=1))
    with pytest.raises(UserError, match="line 1: a value goes on over several lines"):
        streaming.open_stream(path).first_rows()


def test_doubtful_later_rows_are_reported_once(tmp_path, caplog):
    rows = [{"text": row["text"], "size": str(row["size"])} for row in ROWS]
    rows[13]["text"] = rows[37]["text"] = rows[14]["size"] = ""
    texts(build(tmp_path, generated(rows), [Task("mood", text="text", label="size")]), 22)
    for problem in ("no text", "leaving out"):
        assert caplog.text.count(problem) == 1
    rows[30]["size"] = "1,234"
    with pytest.raises(UserError, match="'1,234' may be thousands"):
        texts(build(tmp_path, generated(rows), [Task("mood", text="text", label="size")]), 22)


@pytest.mark.parametrize(("rows", "is_sorted"), [(ROWS.sort("mood"), True), (ROWS, False)])
def test_a_sorted_stream_gets_a_warning(tmp_path, caplog, rows, is_sorted):
    build(tmp_path, generated(rows), [Task("mood", text="text", label="mood", labels=toys.MOODS)])
    assert ("sorted by label" in caplog.text) == is_sorted


def test_a_stream_that_cannot_start_again_is_named(tmp_path):
    class Once:
        rows = iter(ROWS)

        def __iter__(self):
            return self.rows

    with pytest.raises(UserError, match=r"Task 'mood'.* when it was read again"):
        texts(build(tmp_path, Once()), 20)


def test_blocks_without_labels_or_keys_are_passed_over(tmp_path):
    rows = [*ROWS.take(BLOCK), *[{"text": "cat"}] * BLOCK, {"text": "dog", "mood": "good"}]
    assert len(set(texts(build(tmp_path, generated(rows)), 6))) == BLOCK + 1


def test_classes_come_from_the_features_and_validation_may_be_a_stream(tmp_path):
    rows = ROWS.cast_column("mood", ClassLabel(names=toys.MOODS)).sort("mood")
    trainer = build(tmp_path, rows.to_iterable_dataset(), given={"eval_dataset": rows.to_iterable_dataset()})
    assert trainer.tasks[0].labels == toys.MOODS
    assert trainer.evaluate()["eval_mood_loss"] == trainer.evaluate(rows)["eval_mood_loss"]


TRUSTED = {"trusted_dataset": toys.sentences(12, 4)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": generated([])}, "Task 'mood': the stream is empty"),
        ({"train": generated(ROWS.sort("mood"))}, "only one class.* first 12 rows"),
        ({"train": split_dataset_by_node(generated(), 0, 2)}, "split_dataset_by_node"),
        ({"max_steps": -1}, "Task 'mood'.* max_steps"),
        ({"tasks": [MOOD, SIZE], "sampler": "temperature"}, "'temperature' needs the size of task 'mood'"),
        ({"sampler": {"name": "proportional", "sizes": {"moods": 1}}}, "Did you mean 'mood'"),
        ({"tasks": [Task("mood", text="text", label="mood", class_weights="balanced")]}, "balanced` needs indexed"),
        ({"tasks": [Task("mood", text="text", votes=["mood"])]}, "`votes` needs indexed"),
        ({"given": TRUSTED}, "'auto' relabels"),
        ({"given": TRUSTED, "noise_method": "none", "trusted_holdout": 0.3}, "trusted_holdout needs indexed"),
        ({"given": {"unlabeled_dataset": ROWS.select_columns("text")}}, "unlabelled data needs indexed"),
        ({"given": {"trusted_dataset": generated()}}, "Only training rows are streamed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_stream_cannot_do_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        build(tmp_path, **{"train": generated()} | settings)


@pytest.mark.parametrize("has_named_losses", [False, True])
def test_a_scripts_lone_stream_gives_the_trainers_update_and_resumes(tmp_path, has_named_losses):
    def trained(cls, name, checkpoint=None, **given):
        torch.manual_seed(0)
        model, collator, rows = stock_scripts.classifier()
        if has_named_losses:
            model = named_losses.Summed() if cls is Trainer else own_losses.Heads()
            collator, rows = own_losses.collator(), own_losses.rows(13)
        saving = {"save_strategy": "no" if checkpoint else "steps", "save_steps": 3, "max_steps": 6}
        args = TrainingArguments(tmp_path / name, **stock_scripts.PLAIN | saving)
        cls(model, args, collator, generated(list(rows)), **given).train(checkpoint)
        return toys.weights(model)

    ours = trained(toys.MultiTaskTrainer, "ours")
    torch.testing.assert_close(ours, trained(Trainer, "stock"))
    assert torch.equal(trained(toys.MultiTaskTrainer, "ours", str(tmp_path / "ours" / "checkpoint-3")), ours)
    with pytest.raises(UserError, match="had started again"):
        trained(toys.MultiTaskTrainer, "ours", True)
    with pytest.raises(UserError, match="need indexed rows"):
        trained(toys.MultiTaskTrainer, "refused", sampler="uniform")


def test_a_recipe_streams_files_and_hub_datasets(tmp_path):
    (tmp_path / "hub").mkdir()
    written(tmp_path / "hub", "train.parquet"), written(tmp_path, "a.csv")
    (tmp_path / "recipe.yaml").write_text(f"""
        model_name_or_path: {layouts.checkpoint(tmp_path, "bert")}
        tasks:
          - {{name: mood, label: mood, train: a.csv, streaming: true, validation: a.csv}}
          - {{name: size, label: size, train: {{dataset: {tmp_path / "hub"}, split: train, streaming: true}}}}
          - {{name: whole, label: size, train: a.csv}}
        output_dir: {tmp_path / "run"}
        max_steps: 2
        use_cpu: true
        save_strategy: "no"
    """)
    recipe = Recipe.load(tmp_path / "recipe.yaml")
    trainer, metrics = run(recipe)
    assert [bool(source.stream) for source in trainer.setup.sources] == [True, True, False]
    assert "eval_mood_loss" in metrics and "eval_size_loss" not in metrics
    assert str(check(recipe.override(streaming="true"))).count("Only its first rows were read") == 3
    assert "'size': validation_share needs indexed" in str(check(recipe.override(validation_share=0.1)).errors)
    with pytest.raises(UserError, match="comparing and grouping need indexed rows"):
        Trials(recipe)
