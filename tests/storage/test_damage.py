"""Damaged files are named, and those of a later format are refused."""

import json
import shutil

import pytest
import torch

import hf_mtl
from hf_mtl import MultiTaskModel, UserError
from hf_mtl.cli import main
from hf_mtl.sampling.draw_log import read_draws
from tests import toys
from tests.storage import scripts

MODEL = ["hf_mtl.json", "config.json", "model.safetensors", "heads.safetensors", "tokenizer.json"]
MODEL += ["tokenizer_config.json"]


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def delete(path):
    path.unlink()


def zero(path):
    """The second half, which leaves a safetensors file's header readable."""
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("has_checksums", [True, False], ids=["saved", "downloaded"])
@pytest.mark.parametrize(
    ("damage", "name"), [*((how, name) for how in (cut, delete) for name in MODEL), (cut, "hf_mtl_card.json")]
)
def test_a_damaged_model_is_refused_by_name(run, rows, capsys, damage, name, has_checksums):
    damage(run / name)
    if not has_checksums:
        delete(run / "complete.json")
    assert main(["evaluate", str(run), str(rows)]) == 2
    assert name in capsys.readouterr().err


@pytest.mark.parametrize("name", ["hf_mtl.json", "heads.safetensors", "tokenizer.json"])
def test_a_damaged_run_is_not_trained_on_as_a_bare_backbone(run, train, tmp_path, capsys, name):
    delete(run / name)
    assert train(tmp_path / "more", "--model_name_or_path", run) == 2
    assert name in capsys.readouterr().err


@pytest.mark.parametrize("name", ["model.safetensors", "heads.safetensors"])
def test_changed_weights_load_only_once_the_advice_is_followed(run, name):
    zero(run / name)
    with pytest.raises(UserError, match=rf"{name}: it has changed.*delete complete\.json"):
        MultiTaskModel.from_pretrained(run)
    delete(run / "complete.json")
    MultiTaskModel.from_pretrained(run)


@pytest.mark.parametrize("name", ["hf_mtl.json", "config.json", "complete.json"])
def test_json_of_another_shape_is_refused_by_name(run, name):
    (run / name).write_text('{"tasks": "none", "model_type": "none"}')
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        MultiTaskModel.from_pretrained(run)


def test_a_damaged_adapter_is_refused_by_name(tmp_path, tiny_bert):
    scripts.trainer(tmp_path, tiny_bert, lora=True).save_model()
    zero(tmp_path / "adapter" / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"adapter_model\.safetensors"):
        MultiTaskModel.from_pretrained(tmp_path)


def test_what_users_do_to_a_folder_is_no_damage(run):
    answer = hf_mtl.pipeline(run)
    edit(run / "config.json", hidden_dropout_prob=0.3)
    (run / "README.md").write_text("Mine")
    for name in ("all_results.json", "hf_mtl_card.json", "checkpoint-2/optimizer.pt"):
        delete(run / name)
    before = (run / "tokenizer.json").read_bytes()
    answer.model.tokenizer("a cat", truncation=True, max_length=7)
    answer.model.tokenizer.save_pretrained(run)
    assert (run / "tokenizer.json").read_bytes() != before
    assert (
        hf_mtl.pipeline(run)("a good cat")
        == hf_mtl.pipeline(run / "checkpoint-2")("a good cat")
        == answer("a good cat")
    )


@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.pt", "hf_mtl_state.pt", "rng_state.pth", "trainer_state.json"]
)
def test_a_damaged_checkpoint_is_passed_over(run, train, finished, capsys, name):
    zero(run / "checkpoint-2" / name)
    assert train(run, "--resume_from_checkpoint", run / "checkpoint-2") == 2
    assert f"checkpoint-2/{name}" in capsys.readouterr().err
    assert train(run, "--resume_from_checkpoint", "true") == 0
    assert f"passed over ({run}/checkpoint-2/{name}" in capsys.readouterr().err
    assert (run / "model.safetensors").read_bytes() == (finished / "model.safetensors").read_bytes()


def test_without_a_sound_checkpoint_the_damage_is_named(run, train, capsys):
    shutil.rmtree(run / "checkpoint-1")
    zero(run / "checkpoint-2" / "optimizer.pt")
    assert train(run, "--resume_from_checkpoint", "true") == 2
    assert "optimizer.pt" in capsys.readouterr().err


def test_a_damaged_best_checkpoint_is_not_loaded(tmp_path, tiny_bert):
    each_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    scripts.trainer(tmp_path, tiny_bert, load_best_model_at_end=True, learning_rate=0, max_steps=2, **each_step).train()
    zero(tmp_path / "checkpoint-1" / "model.safetensors")
    with pytest.raises(UserError, match=r"checkpoint-1/model\.safetensors"):
        scripts.trainer(
            tmp_path, tiny_bert, load_best_model_at_end=True, learning_rate=0, max_steps=2, **each_step
        ).train(True)


LATER = {"format_version": 9, "hf_mtl_version": "7.0"}
UPGRADE = "has format version 9, and this release reads up to 2. Upgrade hf_mtl to 7.0 or later"


@pytest.mark.parametrize("name", ["hf_mtl.json", "hf_mtl_identity.json", "complete.json", "hf_mtl_state.pt"])
def test_a_later_checkpoint_is_refused_and_not_passed_over(run, train, capsys, name):
    path = run / "checkpoint-2" / name
    saved = torch.load(path) if name.endswith(".pt") else json.loads(path.read_text())
    assert saved["format_version"] == 2
    torch.save(saved | LATER, path) if name.endswith(".pt") else edit(path, **LATER)
    assert train(run, "--resume_from_checkpoint", "true") == 2
    assert f"{path} {UPGRADE}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("hf_mtl_card.json", hf_mtl.pipeline),
        ("complete.json", hf_mtl.pipeline),
        ("training_args.json", hf_mtl.report),
        ("draws.jsonl", read_draws),
    ],
)
def test_a_later_file_of_a_run_is_refused(run, name, read):
    text = (run / name).read_text()
    saved = json.loads(text.splitlines()[0] if name.endswith(".jsonl") else text)
    assert saved["format_version"] == 2
    (run / name).write_text(json.dumps(saved | LATER))
    with pytest.raises(UserError, match=f"{name} {UPGRADE}"):
        read(run)


def test_a_tokenizer_of_another_model_is_refused(run):
    other = toys.tokenizer()
    other.add_tokens(["zebra"])
    other.save_pretrained(run)
    with pytest.raises(UserError, match=r"tokenizer\.json: it has changed"):
        hf_mtl.pipeline(run)
