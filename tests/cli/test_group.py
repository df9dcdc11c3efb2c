import json

import pytest

TABLE = """network,cost,split,a,b
both,1,validation,0.5,0.5
both,1,test,0.6,0.7
small a,0.5,validation,0.4,
small a,0.5,test,0.65,
"""


def test_a_table_of_losses_needs_no_recipe(cli, tmp_path):
    (tmp_path / "losses.csv").write_text(TABLE)
    assert "small a" in cli("group", "--losses", "losses.csv", "--budget", 1.5, "--output_dir", "out").out
    found = json.loads((tmp_path / "out" / "grouping.json").read_bytes())
    assert found["serving"] == {"a": "small a", "b": "both"}
    assert found["test_total"] == pytest.approx(1.35)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.4", "low", "network 2, validation, a"),
        ("both,1", "both,-1", "network 1, cost"),
        ("both,1,test", "both,1,validation", "two validation rows"),
        ("network", "name", "column `network`"),
        ("both,1", "both,2", "Raise the budget"),
    ],
)
def test_mistakes_in_a_table(cli, tmp_path, old, new, message):
    (tmp_path / "losses.csv").write_text(TABLE.replace(old, new))
    assert message in cli("group", "--losses", "losses.csv", "--budget", 1.5, status=2).err


def test_groups_a_recipe_and_reports_it(cli, project, tmp_path):
    cli("group", project / "recipe.yaml", "--budget", 1, "--method", "tag_first_order", "--output_dir", "out")
    cli("check", "out/group-mood+slots.yaml")
    cli("report", "out")
    assert "Task affinities" in (tmp_path / "out" / "report.html").read_text()
