import csv
import json
import random
from types import SimpleNamespace

import pytest

from hf_mtl.cli import main

WORDS = {"pos": ["good", "great"], "neg": ["bad", "poor"]}


@pytest.fixture(scope="session")
def project(tmp_path_factory, tiny_bert):
    """A folder with a recipe: `mood` reads the column `text`, and `slots` the column `tokens`."""
    folder, rng = tmp_path_factory.mktemp("project"), random.Random(0)
    for split, count in (("train", 32), ("validation", 8), ("test", 12)):
        labels = [("pos", "neg")[row % 2] for row in range(count)]
        sentences = [[rng.choice(["the", "a"]), rng.choice(WORDS[label]), "film"] for label in labels]
        with open(folder / f"mood-{split}.csv", "w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *zip(map(" ".join, sentences), labels, strict=True)])
        rows = [{"tokens": words, "tags": ["O", "B-quality", "O"]} for words in sentences]
        (folder / f"slots-{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "recipe.yaml").write_text(
        f"model_name_or_path: {tiny_bert}\n"
        "tasks:\n"
        "  - {name: mood, train: mood-train.csv, validation: mood-validation.csv, test: mood-test.csv}\n"
        "  - {name: slots, train: slots-train.jsonl, validation: slots-validation.jsonl}\n"
        "max_steps: 3\n"
        "use_cpu: true\n"
    )
    return folder


@pytest.fixture(scope="session")
def saved_run(project):
    assert main(["train", str(project / "recipe.yaml"), "--output_dir", str(project / "run")]) == 0
    return project / "run"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the program in an empty folder, and check its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        returned = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert returned == status, err
        return SimpleNamespace(out=out, err=err)

    return run
