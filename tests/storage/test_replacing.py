"""A folder holds the old run whole or the new one whole, and the user's files stay."""

import itertools
import json
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from hf_mtl import MultiTaskModel, UserError, report
from hf_mtl.cli import main
from hf_mtl.storage.checkpoint_folders import to_resume
from tests import toys
from tests.storage import scripts
from tests.storage.watching import contents, kills


def states(copies):
    """Each run of equal contents, with a copy from its end, where a switch has made the most links."""
    return [(found, [*same][-1]) for found, same in itertools.groupby(copies, contents)]


def loaded(folder, stock):
    if not stock:
        return toys.weights(MultiTaskModel.from_pretrained(folder))
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    return model(torch.tensor([[2, 7, 9, 3]])).logits


@pytest.mark.parametrize("stock", [False, True], ids=["tasks", "stock"])
@pytest.mark.parametrize(("old_lora", "new_lora"), [(True, False), (False, True)])
def test_overwriting_is_one_step(tmp_path, tiny_bert, stock, old_lora, new_lora):
    run, clean = tmp_path / "run", tmp_path / "clean"
    scripts.finish(scripts.trainer(run, tiny_bert, stock=stock, lora=old_lora))
    report(run)
    old, old_answer = contents(run), loaded(run, stock)
    trainer = scripts.trainer(run, tiny_bert, stock=stock, lora=new_lora, seed=1, overwrite_output_dir=True)
    with kills(run, tmp_path / "killed") as copies:
        trainer.train()
        trainer.save_model()
    trainer.save_model(clean)
    assert [found for found, _ in states(copies)] == [old, contents(clean)]
    linked = [copy for copy in copies if any(path.is_symlink() for path in copy.iterdir())]
    before, after = ([*same] for _, same in itertools.groupby(linked, contents))
    assert torch.equal(loaded(before[-1], stock), old_answer)
    assert torch.equal(loaded(after[0], stock), loaded(clean, stock))
    if stock:
        assert torch.allclose(loaded(run, stock), trainer.model.eval()(torch.tensor([[2, 7, 9, 3]])).logits, atol=1e-6)


def test_the_train_command_always_leaves_a_model_with_its_scores_and_a_checkpoint(run, train, tmp_path):
    old = contents(run)
    with kills(run, tmp_path / "killed") as copies:
        assert train(run, "--overwrite_output_dir", "--seed", 1, "--save_total_limit", 1, "--max_steps", 3) == 0
    new = contents(run)
    assert "test_results.json" not in new and b"test_" not in new["all_results.json"]
    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-3"]
    for found, copy in states(copies):
        top = {name: content for name, content in found.items() if "/" not in name}
        if top["model.safetensors"] == old["model.safetensors"]:
            assert top == {name: content for name, content in old.items() if "/" not in name}
        else:
            assert top["heads.safetensors"] == new["heads.safetensors"] and "test_results.json" not in top
            assert json.loads(top.get("all_results.json", "{}")).items() <= json.loads(new["all_results.json"]).items()
        MultiTaskModel.from_pretrained(copy)
        for checkpoint in [to_resume(copy, None), *copy.glob("checkpoint-*")]:
            to_resume(copy, checkpoint)


def test_save_pretrained_and_drop_are_one_step(tmp_path):
    run, smaller = tmp_path / "run", tmp_path / "smaller"
    toys.trainer(run).save_model()
    old = contents(run)
    with kills(smaller, tmp_path / "dropping") as copies:
        assert main(["drop", str(run), "--task", "size", "--output", str(smaller)]) == 0
    (nothing, unfinished), (whole, _) = states(copies)
    assert nothing == {} and whole == contents(smaller)
    assert main(["drop", str(run), "--task", "size", "--output", str(unfinished)]) == 0
    assert main(["drop", str(run), "--task", "size", "--output", str(smaller)]) == 2
    with kills(run, tmp_path / "saving") as copies:
        MultiTaskModel.from_pretrained(smaller).save_pretrained(run)
    assert [found for found, _ in states(copies)] == [old, contents(smaller)]


@contextmanager
def no_room_for(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size - 1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("strategy", ["no", "steps"])
def test_a_full_disk_leaves_the_old_run(run, train, capsys, strategy):
    old = contents(run, hidden=True)
    with no_room_for(run / "model.safetensors"):
        status = train(run, "--overwrite_output_dir", "--seed", 1, "--save_strategy", strategy)
    assert status == 2 and f"Cannot save {run}" in capsys.readouterr().err
    assert contents(run, hidden=True) == old


def test_a_full_disk_leaves_no_part_of_an_export(run, tmp_path, capsys):
    with no_room_for(run / "model.safetensors"):
        status = main(["export", str(run), "--output", str(tmp_path / "exported")])
    assert status == 2 and "Cannot save" in capsys.readouterr().err
    assert list((tmp_path / "exported").iterdir()) == []


def test_scores_wait_for_their_model(run, tiny_bert):
    old = contents(run)
    trainer = scripts.trainer(run, tiny_bert, overwrite_output_dir=True)
    trainer.save_metrics("baseline", {"baseline_loss": 9.0})
    trainer.train()
    trainer.save_metrics("eval", {"eval_loss": 1.0})
    trainer.save_state()
    trainer.create_model_card(license="mit")
    assert {name for name in old if contents(run)[name] != old[name]} == {"complete.json"}
    assert (run / "pending" / "eval_results.json").is_file()
    trainer.save_model()
    assert json.loads((run / "all_results.json").read_text()) == {"baseline_loss": 9.0, "eval_loss": 1.0}
    assert json.loads((run / "trainer_state.json").read_text())["global_step"] == 1
    assert "license: mit" in (run / "README.md").read_text()
    assert not [path for pattern in ("pending", "test_*", "checkpoint-*") for path in run.glob(pattern)]


def test_saving_the_same_weights_again_keeps_their_scores(run):
    report(run)
    old = contents(run)
    MultiTaskModel.from_pretrained(run).save_pretrained(run)
    trainer = toys.trainer(run, toys.four_tasks()[:1], model=str(run))
    trainer.save_metrics("later", {"later_loss": 1.0})
    trainer.save_model()
    assert contents(run).keys() == {*old, "later_results.json"}
    assert json.loads(contents(run)["all_results.json"]) == json.loads(old["all_results.json"]) | {"later_loss": 1.0}


@pytest.mark.parametrize("name", ["config.json", "vocab.txt", "all_results.json", "complete.json", "draws.jsonl"])
def test_a_file_of_the_users_is_refused_before_training(tmp_path, train, capsys, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text('{"mine": 1}')
    assert train(".", "--overwrite_output_dir") == 2
    assert f"holds {name}, which hf_mtl did not write" in capsys.readouterr().err
    assert contents(tmp_path, hidden=True) == {name: b'{"mine": 1}'}


def test_a_folder_that_is_only_named_like_a_checkpoint_is_refused(run, train, capsys):
    (run / "checkpoint-7").mkdir()
    (run / "checkpoint-7" / "notes.txt").write_text("mine")
    before = contents(run, hidden=True)
    assert train(run, "--overwrite_output_dir") == 2 and "checkpoint-7 is no checkpoint" in capsys.readouterr().err
    assert contents(run, hidden=True) == before


def test_other_files_of_the_users_stay(tmp_path, train, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = dict.fromkeys(["README.md", "report.html", "my_results.json", "embeddings.pt", "train.py"], b"mine")
    for name in mine:
        Path(name).write_bytes(b"mine")
    assert train(".") == 0 and train(".", "--overwrite_output_dir", "--seed", 1) == 0
    assert mine.items() <= contents(tmp_path).items()


def test_a_base_model_is_not_saved_over(tmp_path, tiny_bert, train):
    base = shutil.copytree(tiny_bert, tmp_path / "base")
    assert train(base, "--model_name_or_path", base, "--overwrite_output_dir") == 2
    trainer = scripts.trainer(tmp_path / "run", base, lora=True)
    for save in (trainer.save_model, trainer.model.save_pretrained):
        with pytest.raises(UserError, match="did not write"):
            save(base)
    assert contents(base, hidden=True) == contents(Path(tiny_bert))


def test_a_file_that_appears_during_training_costs_neither_it_nor_the_model(tmp_path, tiny_bert):
    trainer = scripts.trainer(tmp_path, tiny_bert)
    trainer.train()
    (tmp_path / "config.json").write_text("mine")
    trainer.save_model()
    assert (tmp_path / "config.json.1.bak").read_text() == "mine"
    assert torch.equal(loaded(tmp_path, False), toys.weights(trainer.model))


def test_a_stock_script_may_save_to_its_folder_itself(tmp_path, tiny_bert):
    for seed in (1, 2):
        trainer = scripts.trainer(tmp_path, tiny_bert, stock=True, seed=seed, overwrite_output_dir=True)
        toys.tokenizer().save_pretrained(tmp_path)
        trainer.train()
        trainer.model.save_pretrained(tmp_path)
        trainer.save_metrics("train", {"seed": seed})
        assert json.loads((tmp_path / "all_results.json").read_text()) == {"seed": seed}


def test_an_adapter_keeps_the_base_that_lies_in_its_folder(tmp_path, tiny_bert):
    scripts.finish(scripts.trainer(tmp_path, tiny_bert, stock=True))
    base = toys.weights(AutoModel.from_pretrained(tmp_path))
    trainer = scripts.finish(scripts.trainer(tmp_path, tmp_path, stock=True, lora=True, overwrite_output_dir=True))
    assert torch.allclose(loaded(tmp_path, True), trainer.model.eval()(torch.tensor([[2, 7, 9, 3]])).logits, atol=1e-6)
    assert base.any()
