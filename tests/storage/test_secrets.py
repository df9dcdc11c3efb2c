import pytest

from hf_mtl import report
from hf_mtl.cli import main
from hf_mtl.recipe import Recipe
from hf_mtl.redaction import without_secrets
from tests.storage import scripts
from tests.storage.watching import contents, kills

TOKEN = "hf_" + "Fake" * 8


@pytest.mark.parametrize("stock", [False, True], ids=["tasks", "stock"])
def test_no_file_of_a_run_ever_holds_a_token(tmp_path, tiny_bert, capsys, caplog, stock):
    caplog.set_level("DEBUG", "hf_mtl")
    loading = {} if stock else {"model_init_kwargs": {"token": TOKEN}}
    run = tmp_path / "run"
    trainer = scripts.trainer(run, tiny_bert, stock=stock, lora=True, hub_token=TOKEN, save_strategy="steps", **loading)
    with kills(run, tmp_path / "killed") as copies:
        scripts.finish(trainer)
    report(run)
    if not stock:
        trainer.model.export(run / "exported")
    files = {item for folder in (run, *copies) for item in contents(folder, hidden=True).items()}
    assert {name for name, content in files if TOKEN.encode() in content} == set()
    assert (run / f"training_args.{'bin' if stock else 'json'}").is_file() and trainer.args.hub_token == TOKEN
    assert TOKEN not in "".join([*capsys.readouterr(), caplog.text])


@pytest.mark.parametrize(
    "lines",
    [
        f"hub_token: {TOKEN}\nhub_token: {TOKEN}x",
        "model_init_kwargs: [{token: hf_FakeFake}]",
        f"model_init_kwargs: token={TOKEN}",
    ],
)
def test_a_refusal_quotes_no_token(tmp_path, rows, capsys, lines):
    (tmp_path / "recipe.yaml").write_text(f"tasks: [{{name: mood, train: {rows}}}]\n{lines}\n")
    assert main(["check", str(tmp_path / "recipe.yaml")]) == 2
    assert "FakeFake" not in "".join(capsys.readouterr())


def test_a_recipe_prints_no_token(rows):
    assert TOKEN not in repr(Recipe.from_files([rows]).override(hub_token=TOKEN))


def test_only_secrets_are_left_out():
    plain = {"token": True, "pad_token": "[PAD]", "label2id": {"password": 1}, "url": "https://host/a@b?split=train"}
    assert without_secrets(plain) == plain
    secret = {"headers": [{"Authorization": "Bearer x"}], "url": "https://me:x@host/a.csv?token=x&split=train"}
    assert without_secrets(secret | {"api_key": "x", "login": TOKEN}) == {
        "headers": [{}],
        "url": "https://host/a.csv?split=train",
    }
