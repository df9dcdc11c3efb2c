from pathlib import Path

import pytest
import transformers

import hf_mtl


def test_an_export_answers_like_the_run_and_is_not_overwritten(cli, saved_run):
    cli("export", saved_run, "--output", "stock")
    assert sorted(path.name for path in Path("stock").iterdir()) == ["mood", "slots"]
    (stock,) = transformers.pipeline("text-classification", "stock/mood")("a good film")
    labels, scores = hf_mtl.pipeline(saved_run).predict({"text": ["a good film"]}, ["mood"])["mood"]
    assert stock == {"label": labels[0], "score": pytest.approx(scores[0], abs=1e-5)}
    assert "mood" in cli("export", saved_run, "--output", "stock", status=2).err


def test_one_task(cli, saved_run):
    cli("export", saved_run, "--output", "stock", "--task", "slots")
    assert [path.name for path in Path("stock").iterdir()] == ["slots"]
