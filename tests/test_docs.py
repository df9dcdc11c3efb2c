"""Runs the manual's examples on a tiny random model, and checks that what its pages name exists."""

import json
import pkgutil
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from transformers import TrainingArguments

from hf_mtl import cli
from hf_mtl.recipe import DEFAULT_MODEL
from tests import toys

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    str(path.relative_to(ROOT))
    for path in (*ROOT.glob("docs/**/*.md"), ROOT / "README.md", ROOT / "benchmarks/README.md")
)
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.fixture
def follow(tiny_bert, tmp_path, monkeypatch):
    """Runs a page's Python, and on request its commands, in an empty folder. Returns the variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    for name in (DEFAULT_MODEL, "distilbert-base-uncased"):  # a folder takes precedence over a Hub id
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(tiny_bert)
    finish = TrainingArguments.__post_init__

    def briefly(args):
        args.max_steps, args.use_cpu, args.disable_tqdm = 2, True, True
        finish(args)

    monkeypatch.setattr(TrainingArguments, "__post_init__", briefly)

    def run(page, *, commands=False):
        variables = {}
        for language, code in BLOCK.findall(read(page)):
            if language == "python":
                exec(compile(code, page, "exec"), variables)
            elif language == "sh" and commands:
                for line in code.splitlines():
                    program, *arguments = shlex.split(line, comments=True)
                    assert program == "hf-mtl" and cli.main(arguments) == 0, line
        return variables

    return run


def test_the_guide_to_several_tasks(follow):
    page = follow("docs/guides/several-tasks.md", commands=True)
    assert page["answer"]["intent"]["label"] in set(pd.read_json(page["train"]["intent"], lines=True)["label"])
    assert len(page["answer"]["slots"]["label"]) == 7
    assert Path("runs/two-tasks/report.html").is_file()
    assert {path.parent.name for path in Path("exported").glob("*/config.json")} == {"intent", "slots"}


@pytest.mark.slow
def test_the_guide_to_noisy_labels(follow, capsys):
    page = follow("docs/guides/noisy-labels.md", commands=True)
    assert (page["crowd"]["label"] != page["right"]["label"]).mean() == pytest.approx(0.3, abs=0.01)
    assert list(page["worst"]["text"]) == list(page["right"]["text"][page["worst"]["row"]])
    printed = capsys.readouterr().out
    assert "Estimated noise rate" in printed
    for run in ("noisy", "trusted"):
        accuracy = json.loads(Path(f"runs/{run}/all_results.json").read_text())["test_crowd_accuracy"]
        assert f"accuracy {accuracy:.4f}" in printed


def test_the_guide_to_an_existing_script(follow):
    page = follow("docs/guides/existing-script.md")
    assert page["answer"]["label"] in page["labels"].values()
    assert page["trainer"].model is page["model"] and not Path("runs/script/hf_mtl.json").exists()


@pytest.fixture
def users_files(page, follow):
    """The files and models that the reference pages take for granted."""
    rows = toys.sentences(24).to_pandas()[["text", "mood"]].rename(columns={"mood": "label"})
    for name in ("intents", "intents-dev", "reviews", "crowd"):
        rows.to_csv(f"{name}.csv", index=False)
    rows.head(9).to_csv("checked.csv", index=False)
    rows.to_json("topics.jsonl", orient="records", lines=True)
    rows.to_excel("reviews.xlsx", index=False)
    files = {"intent": "intents.csv", "topic": "topics.jsonl"}
    tasks = [{"name": name, "train": file, "validation": "intents-dev.csv"} for name, file in files.items()]
    Path("recipe.yaml").write_text(json.dumps({"tasks": tasks}))
    for run in ("runs/quickstart", "me/bot"):
        if f'"{run}"' in read(page):
            assert cli.main(["train", "recipe.yaml", "--output_dir", run]) == 0


# The guides are run above, and docs/extending.md in test_extending.py.
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page == "docs/compare.md"))
        for page in PAGES
        if "```python" in read(page) and not re.search("guides|extending", page)
    ],
)
def test_reference_examples_run(page, follow, users_files):
    assert len(follow(page)) > 1  # more than `__builtins__`


def anchors(path):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read(path)), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", read(page))):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.parametrize("page", PAGES)
def test_named_modules_and_files_exist(page):
    text = read(page)
    for name in set(re.findall(r"(?<![\w./])hf_mtl(?!\.json|\.lock)(?:\.\w+)+", text)):
        pkgutil.resolve_name(name)
    paths = re.findall(r"(?<![\w./])(?:hf_mtl|tests|benchmarks|recipes|docs)/[\w./-]*[\w/]", text)
    paths += [
        f"benchmarks/{name}.py"
        for name in re.findall(r"-m benchmarks\.(\w+)", text)
        if not (ROOT / "benchmarks" / name / "__main__.py").exists()
    ]
    for name, file in re.findall(r"\[`(?:\w+\.)*(\w+)(?<!\.py)`\]\(([^)]+\.py)\)", text):
        assert re.search(rf"^ *(class |def )?{name}\b", read(Path(page).parent / file), re.M), f"{name} in {file}"
    assert not [path for path in paths if not (ROOT / path).exists()]
