import json
import re
from pathlib import Path

import pytest

from hf_mtl.recipe import Recipe, check


def test_the_figures_of_a_worked_example(cli, tiny_bert):
    rows = [f"cat {row},pos" for row in range(10)] + [f"{'dog ' * 9}{row},neg" for row in range(5)]
    Path("a.csv").write_text("\n".join(["text,label", *rows, *(f"horse {row}," for row in range(5))]))
    flags = ["--max_length", 8, "--per_device_train_batch_size", 4, "--validation_share", 0.2, "--num_train_epochs", 3]
    shown = cli("check", "a.csv", "--model_name_or_path", tiny_bert, *flags).out
    figures = [
        "a: classification",
        "rows +20",
        "blank labels +5",
        "truncated at 8 tokens +25.0%",
        "'pos' +10",
        "'neg' +5",
    ]
    for figure in [*figures, "3 of the training rows are held out", r"steps: 9 \(3 an epoch\)"]:
        assert re.search(figure, shown), figure
    assert [path.name for path in Path().iterdir()] == ["a.csv"]


def test_the_expected_steps_are_those_taken(cli, project):
    settings = {"max_steps": -1, "num_train_epochs": 1.5, "gradient_accumulation_steps": 3, "sampler": "uniform"}
    cli("train", project / "recipe.yaml", *(f"--{key}={value}" for key, value in settings.items()))
    report = check(Recipe.load(project / "recipe.yaml").override(**settings))
    assert report.steps == json.loads(Path("runs/recipe/trainer_state.json").read_text())["global_step"]
    assert report.splits["mood"]["test"].label_counts == {"neg": 6, "pos": 6}


@pytest.mark.parametrize("command", ["check", "train"])
def test_all_problems_are_listed_at_once(cli, tiny_bert, command):
    Path("scores.csv").write_text("Scores\n\ntext,label\na,1.5\n\nb,n/a\nc,2.5\nd,?\ne,3\n")
    Path("other.csv").write_text("text,verdict\na,1\n")
    Path("ragged.csv").write_text("text,label\na,b,c\n")
    Path("ids.csv").write_text("text,label\n" + "".join(f"row {row},id{row}\n" for row in range(30)))
    Path("tags.jsonl").write_text("".join(f'{{"tokens": "a b", "tags": "{tags}"}}\n' for tags in ["O B-x", "O", "O"]))
    Path("r.yaml").write_text(
        f"model_name_or_path: {tiny_bert}\nmax_steps: many\ntasks:\n"
        "- {name: scores, train: scores.csv, test: other.csv}\n- {name: ragged, train: ragged.csv}\n"
        "- {name: tags, train: tags.jsonl}\n- {name: ids, train: ids.csv}\n- {name: a/b, train: ids.csv}\n"
    )
    said = cli(command, "r.yaml", status=2).err
    for cause in [
        "8 problems",
        "`max_steps`",
        r"scores.csv.*rows 1, 3 \(counting from 0; lines 6, 8\).*not a number",
        "other.csv.*`label` column",
        "ragged.csv, line 2",
        r"tags.jsonl, row 1 \(counting from 0; line 2\).*2 words but 1 tags",
        "tags.jsonl, row 2",
        "ids.csv.*an id or free text",
        "'a/b' cannot name a task",
    ]:
        assert re.search(cause, said), cause


def test_the_data_is_described_even_if_the_model_is_unusable(cli, project):
    shown = cli("check", project / "recipe.yaml", "--model_name_or_path", project, status=2)
    assert re.search("rows +32 +8 +12", shown.out)
    assert "Cannot load" in shown.err
