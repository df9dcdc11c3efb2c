import bz2
import csv
import gzip
import json
import lzma
import os
import random
import uuid

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Value

from hf_mtl.data import reading
from hf_mtl.data.reading import as_dataset, read_batches, read_table
from hf_mtl.data.streaming import open_stream
from hf_mtl.errors import UserError

CLEAN = {"text": ["Good, really", "café"], "label": ["pos", "neg"]}
ROWS = [{"text": "Good, really", "label": "pos"}, {"text": "café", "label": "neg"}]
CSV = 'text,label\n"Good, really",pos\ncafé,neg\n'
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, **options).to_dict()

    return write_and_read


VARIANTS = {
    "plain.csv": CSV,
    "UPPER.CSV": CSV,
    "a[1]*.csv": CSV,
    "bom.csv": "\ufeff" + CSV,
    "windows.csv": CSV.replace("\n", "\r\n"),
    "mixed-ends.csv": CSV.replace("\n", "\r\n", 1),
    "blank-rows.csv": "\n,\n" + CSV.replace("pos\n", "pos\n\n,\n  \n") + "\n\n",
    "title.csv": "Survey 2024\n" + CSV,
    "titles.csv": '"Survey, March",\nExported by,me\n,\n' + CSV,
    "title-with-comma.csv": "Survey, March\n\ntext;label\nGood, really;pos\ncafé;neg",
    "title-with-quote.tsv": 'The 5" survey\ntext\tlabel\n"Good, really"\tpos\ncafé\tneg',
    "empty-columns.csv": CSV.replace("\n", ",,\n"),
    "semicolons.csv": "text;label\nGood, really;pos\ncafé;neg",
    "excel-hint.csv": "sep=;\ntext;label\nGood, really;pos\ncafé;neg",
    "tabs.csv": "text\tlabel\nGood, really\tpos\ncafé\tneg",
    "quoted.tsv": '"text"\t"label"\n"Good, really"\t"pos"\n"café"\t"neg"\n',
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.jsonl.xz": lzma.compress(JSON_LINES.encode()),
    "a.jsonl.zst": pa.compress(JSON_LINES.encode(), "zstd", asbytes=True),
    "loose.jsonl": "\ufeff\n" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "lines.json": JSON_LINES,
    "list.json": json.dumps(ROWS, indent=2),
    "list.jsonl": json.dumps(ROWS),
    "columns.json": json.dumps(CLEAN),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    **{f"pandas-{form}.json": pd.DataFrame(CLEAN).to_json(orient=form) for form in ("columns", "index", "split")},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_ordinary_variants_give_the_clean_table(read, name, tmp_path):
    assert read(name, VARIANTS[name]) == CLEAN
    assert [batch for batch in read_batches(tmp_path / name, 1) if batch["label"] != [None]] == [
        {name: [cell] for name, cell in row.items()} for row in ROWS
    ]


MISTAKES = {
    "no-header.csv": ("Survey 2024\n\ngood film,pos\nbad film,neg\nfine film,pos\n", "line 3: 2 cells.*title"),
    "unquoted.csv": ("body\nGood, really\nBad, truly\n", "line 2: 2 cells"),
    "unnamed.csv": ("body,\na,b\n", "line 1: column 2 has no name.*title"),
    "huge-cell.csv": ("text\n" + "x" * 5_000_001, "line 2: a cell holds more than 5,000,000"),
    "wide.csv": (",".join(f"c{i}" for i in range(10_001)), "more than 10,000 columns"),
    "wide.jsonl": ("".join(f'{{"k{i}": 1}}\n' for i in range(10_001)), "more than 10,000 different keys"),
    "ragged.conll": ("a O\nb\n", "line 2: 1 columns, but line 1 has 2"),
    "empty.conll": ("", "has no rows"),
    "long-row.csv": ('text,label\n"a\nb",pos\nx, y,neg\n', "line 4: 3 cells"),
    "short-row.csv": (CSV + "alone\n", "line 4: 1 cells"),
    "open-quote.csv": ('text,label\n"Hello,pos\nbye,neg\n', "line 2: a cell opens with a double quote"),
    "twice.csv": ("text,label,label\na,b,c\n", "two columns are named 'label'"),
    "joined.csv": (CSV + CSV, "line 4: the column names appear again"),
    "merged.tsv": ('text\tlabel\n"opens\tpos\ncloses"\tneg\n', "line 2: a double quote opens here"),
    "cp1252.csv": (CSV.encode("cp1252"), "not UTF-8 near .*caf"),
    "utf16.csv": (CSV.encode("utf-16"), "not UTF-8"),
    "header-only.csv": ("text,label\n", "has no rows"),
    "empty.csv": ("", "has no rows"),
    "empty.jsonl": ("", "has no rows"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-9], "Cannot read"),
    "fake.parquet": (CSV, "Cannot read"),
    "book.xls": ("", "Save it as one of"),
    "fake.xlsx": (CSV, "Cannot read"),
    "broken.jsonl": (JSON_LINES + "{'text': 1}\n", "line 3, character 2: invalid JSON"),
    "deep.jsonl": ("[" * 100_000, "nested too deeply"),
    "bare.jsonl": ('{"text": "a"}\n"b"\n', "line 2.: found 'b' instead of a row"),
    "mixed.jsonl": (JSON_LINES + '\n{"text": 7}\n' + JSON_LINES, "line 4.: column 'text' cannot hold 7 after 'Good"),
    "mixed-list.jsonl": ('{"tags": ["O"]}\n{"tags": "O"}\n', "line 2.: column 'tags'"),
    "mixed-list-second.jsonl": ('{"tags": "O"}\n{"tags": ["O"]}\n', "line 2.: column 'tags'"),
    "mixed-bool.jsonl": ('{"label": 0.5}\n{"label": true}\n', "line 2.: column 'label'"),
    "mixed.json": ('[{"label": 1}, {"label": "x"}]', "row 1 .counting from 0.: column 'label'"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}\n', "line 1.: column 'text'"),
    "uneven.json": ('{"text": ["a", "b"], "label": [1]}', "differ in length"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), "several tables"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_name_the_file_and_the_cause(read, name):
    content, cause = MISTAKES[name]
    with pytest.raises(UserError, match=cause) as error:
        read(name, content)
    assert name in str(error.value)


def test_cells_stay_as_written(read):
    texts = ["null", "NA", "None", "007", "1e3", "TRUE", "#tag", "'tis'", " padded ", "2024-01-02", "x" * 300_000]
    assert read("a.csv", "text,label\n" + "".join(f"{text},\n" for text in texts)) == {
        "text": texts,
        "label": [None] * len(texts),
    }
    assert read("a.jsonl", "\n".join(json.dumps({"text": text}) for text in texts)) == {"text": texts}


def test_a_single_column_is_not_split(read):
    assert read("a.csv", "text\na;b\nc;d\n") == {"text": ["a;b", "c;d"]}


def test_blank_rows_can_be_kept(read):
    assert read("a.csv", 'text\na\n""\n\nb\n', keep_blank_rows=True) == {"text": ["a", None, None, "b"]}


def test_json_gaps_are_blank_and_keep_the_type(read):
    table = read("a.jsonl", '{"text": "a"}\n{"label": 1}\n{"label": ""}\n{"label": NaN}\n')
    assert json.dumps(table) == json.dumps({"text": ["a", None, None, None], "label": [None, 1, None, None]})


def test_one_line_of_lists_is_one_row(read):
    assert read("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O", "O"]}')["tokens"] == [["a", "b"]]


def random_rows(rng, pieces):
    return [["".join(rng.choices(pieces, k=rng.randint(0, 3))) + "w" for _ in "abc"] for _ in range(rng.randint(1, 5))]


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_quoted_files_round_trip(tmp_path, name, separator):
    rng = random.Random(0)
    for _ in range(60):
        rows = random_rows(rng, ["'s", '"', ",", ";", "\t", "\\", "\n", "\r\n", " ", "é", "\u2028"])
        with open(tmp_path / name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows([list("abc"), *rows])
        assert [list(row.values()) for row in read_table(tmp_path / name)] == rows


def test_unquoted_tsv_keeps_every_quote(read):
    rng = random.Random(0)
    for _ in range(60):
        rows = [*random_rows(rng, ["'", '"', ",", "\\", " "]), ['"whole"', "'whole'", 'ends"']]
        table = read("a.tsv", "".join("\t".join(row) + "\n" for row in [list("abc"), *rows]))
        assert [list(row) for row in zip(*table.values(), strict=True)] == rows
    assert read("a.tsv", 'a\tb\n"opens\tcloses"\n') == {"a": ['"opens'], "b": ['closes"']}


def test_an_edit_is_seen_even_with_the_same_size_and_time(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("text\nold\n")
    before, stat = read_table(path), path.stat()
    path.write_text("text\nnew\n")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = read_table(path)
    assert after[0] == {"text": "new"}
    assert after._fingerprint != before._fingerprint
    assert after.info.description == str(path)


def test_parquet_and_saved_folders_keep_class_names(tmp_path):
    features = Features({"text": Value("string"), "label": ClassLabel(names=["neg", "pos"])})
    dataset = Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features)
    dataset.to_parquet(tmp_path / "a.parquet")
    DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    for source in ("a.parquet", "saved/train"):
        table = read_table(tmp_path / source)
        assert (table.features, table.to_dict()) == (features, dataset.to_dict())
    assert table.cache_files, "a saved folder stays memory-mapped"
    for source, cause in [("saved", "several splits.*train"), (".", "did not write"), ("no.csv", "does not exist")]:
        with pytest.raises(UserError, match=cause):
            read_table(tmp_path / source)


def test_hub_mapping(monkeypatch):
    def load_dataset(name, config, split):
        if name != "org/set":
            raise FileNotFoundError("no such dataset")
        return Dataset.from_dict({"asked": [config, split]})

    monkeypatch.setattr(reading, "load_dataset", load_dataset)
    table = read_table({"dataset": "org/set", "config": "en", "split": "test"})
    assert (table.to_dict(), table.info.description) == ({"asked": ["en", "test"]}, "org/set (en, test)")
    for source, cause in [
        ({"dataset": "org/set", "spilt": "test"}, "Did you mean 'split'"),
        ({"dataset": "org/set"}, "split: NAME"),
        ({"dataset": "org/other", "split": "test"}, "Cannot load.*org/other"),
    ]:
        with pytest.raises(UserError, match=cause):
            read_table(source)


def test_python_objects(tmp_path):
    dataset = Dataset.from_dict(CLEAN)
    (tmp_path / "a.csv").write_text(CSV, encoding="utf-8")
    assert as_dataset(dataset) is dataset
    frame = pd.DataFrame(CLEAN, index=[7, 3]).astype({"label": "category"})
    for data in (ROWS, frame, tmp_path / "a.csv"):
        assert as_dataset(data).to_dict() == CLEAN
    gaps = pd.DataFrame({"text": ["a", None], "label": pd.array([1, None], dtype="Int64")})
    assert as_dataset(gaps).to_list() == [{"text": "a", "label": 1}, {"text": None, "label": None}]
    assert as_dataset([{"text": "a"}, {"label": 1}]).column_names == ["text", "label"]
    for data in (dataset.to_iterable_dataset(), iter(ROWS)):
        with pytest.raises(UserError, match="streaming=True"):
            as_dataset(data)
    with pytest.raises(UserError, match=r"row 1 .counting from 0.: column 'label'"):
        as_dataset(pd.DataFrame({"label": ["a", 1]}))


def test_a_title_above_unusual_names_or_one_column(read):
    table = {"Beitrag": ["gut", "mies"], "Urteil": ["ja", "nein"]}
    assert read("a.csv", "Umfrage 2024\nBeitrag;Urteil\ngut;ja\nmies;nein\n") == table
    assert read("a.csv", "Inbox\n\ntext\nhello\n") == {"text": ["hello"]}


def test_data_rows_are_never_taken_for_the_header(read):
    rng = random.Random(0)
    for _ in range(200):
        header = rng.choice([["text", "label"], ["body", "verdict"], ["My review", "Stars given"], ["", "text"]])
        rows = [[rng.choice(["text", "good film", "a; b", ""]), rng.choice(["pos", "neg", ""])] for _ in range(6)]
        rows = [*rows, ["last", "pos"]]
        table = read("a.csv", "".join(",".join(row) + "\n" for row in [header, *rows]), keep_blank_rows=True)
        assert table == {name: [row[place] or None for row in rows] for place, name in enumerate(header)}


def test_batches_have_every_key_and_leave_values_alone(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n{"a": 2.5}\n{"a": "x", "late": true}\n')
    batches = json.dumps(list(read_batches(tmp_path / "a.jsonl", 2)))
    assert batches == json.dumps([{"a": [1, 2.5], "late": [None, None]}, {"a": ["x"], "late": [True]}])


def test_a_batch_arrives_before_later_rows_are_parsed(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "a,b\n" * 500 + "a,b,c\n")
    batches = read_batches(tmp_path / "a.csv", 100)
    assert next(batches)["text"] == ["a"] * 100
    with pytest.raises(UserError, match="line 502"):
        list(batches)


def test_parquet_in_batches(tmp_path, read):
    Dataset.from_dict({"n": list(range(5))}).to_parquet(tmp_path / "a.parquet")
    assert [batch["n"] for batch in read_batches(tmp_path / "a.parquet", 2)] == [[0, 1], [2, 3], [4]]
    assert read("b.parquet.gz", gzip.compress((tmp_path / "a.parquet").read_bytes())) == {"n": list(range(5))}


def test_a_gap_in_the_first_json_column_loses_no_row(read):
    table = read("a.json", '{"label": {"0": "x"}, "text": {"0": "a", "1": "b"}}')
    assert table == {"label": ["x", None], "text": ["a", "b"]}


def test_parquet_types_that_a_dataset_lacks_become_text(tmp_path):
    key = uuid.UUID(int=7)
    table = Dataset.from_dict(CLEAN).class_encode_column("label").data.table
    table = table.append_column("id", pa.array([key.bytes, None], pa.uuid()))
    table = table.append_column("notes", pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int32())))
    pq.write_table(table, tmp_path / "a.parquet")
    dataset = read_table(tmp_path / "a.parquet")
    assert dataset[:]["id"] == [str(key), None]
    assert dataset.features["label"].names == ["neg", "pos"]


def test_parquet_columns_of_one_name_are_refused(tmp_path):
    pq.write_table(pa.table([["a"], ["b"]], names=["text", "text"]), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="two columns are named 'text'"):
        read_table(tmp_path / "a.parquet")


def test_where_keeps_some_rows_of_a_hub_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub" / "train.csv").write_text("text,category\na,x\nb,y\nc,x\n")
    source = {"dataset": str(tmp_path / "hub"), "split": "train", "where": {"category": "x"}}
    assert read_table(source)["text"] == open_stream(source).first_rows()["text"][:] == ["a", "c"]
    for where, message in [
        ({"categroy": "x"}, "Did you mean"),
        ({"category": "z"}, r"category=z\) has no rows"),
        ("x", "COLUMN"),
    ]:
        with pytest.raises(UserError, match=message):
            read_table(source | {"where": where})
