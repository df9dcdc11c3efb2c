import csv
import json
import os
import random

import pytest

from hf_mtl.data.reading import read_table
from hf_mtl.data.writing import check_output, write_table
from hf_mtl.errors import UserError


def raw_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_batches_are_joined_and_structures_become_json(tmp_path):
    batches = [{"a": ["é"], "b": [["x", "ü"]], "c": [None]}, {"a": [True], "b": [{"k": 1}], "c": [float("nan")]}]
    write_table(tmp_path / "new" / "out.csv", batches, inputs=[])
    write_table(tmp_path / "out.jsonl", batches, inputs=[])
    assert raw_rows(tmp_path / "new" / "out.csv") == [
        ["a", "b", "c"],
        ["é", '["x", "ü"]', ""],
        ["true", '{"k": 1}', ""],
    ]
    assert [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()] == [
        {"a": "é", "b": ["x", "ü"], "c": None},
        {"a": True, "b": {"k": 1}, "c": None},
    ]


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "'=1"]
    harmless = ["-1.5", "+3", "-1e-05", "-3,5", "'tis", "a=b", -1.5]
    write_table(tmp_path / "out.csv", [{"=name": formulas + harmless}], inputs=[])
    cells = [cell for (cell,) in raw_rows(tmp_path / "out.csv")]
    assert cells == ["'=name", *(f"'{text}" for text in formulas), *map(str, harmless)]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.jsonl"])
def test_our_own_files_read_back_as_they_were(tmp_path, name):
    rng = random.Random(0)
    pieces = ["'", "=", "-", "+", "@", "1", ".", ",", '"', "\t", "\r", "\n", " ", "é"]
    table = {column: ["".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(2000)] for column in ("=a", "b")}
    write_table(tmp_path / name, [table], inputs=[])
    assert read_table(tmp_path / name, keep_blank_rows=True).to_dict() == table


def test_a_failure_leaves_the_earlier_file_and_nothing_else(tmp_path):
    def batches():
        yield {"a": [1]}
        raise KeyboardInterrupt

    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        write_table(tmp_path / "out.csv", batches(), inputs=[])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.csv": "earlier"}


def test_an_input_is_never_overwritten(tmp_path):
    source = tmp_path / "in.csv"
    source.write_text("a\n1\n")
    (tmp_path / "soft.csv").symlink_to(source)
    os.link(source, tmp_path / "hard.csv")
    for name in ("in.csv", "soft.csv", "hard.csv", "absent/../in.csv"):
        with pytest.raises(UserError, match="overwrite an input"):
            write_table(tmp_path / name, [{"a": [2]}], inputs=[source])
    assert source.read_text() == "a\n1\n"


@pytest.mark.parametrize(
    ("name", "cause"), [("out.xlsx", "End its name"), ("folder.csv", "is a folder"), ("file/out.csv", "not a writable")]
)
def test_unusable_outputs_are_refused_early(tmp_path, name, cause):
    (tmp_path / "folder.csv").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=cause):
        check_output(tmp_path / name, [])
