"""Small files that stand for large tables. The limits are lowered, so that a failure takes little memory."""

import gzip
import json
import lzma
import zipfile
from compression import zstd

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook

from hf_mtl import Task, UserError
from hf_mtl.data.reading import as_dataset, read_batches, read_table
from hf_mtl.tasks import resolve_task


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setattr("hf_mtl.limits.ALWAYS_UNPACKED", 3_000_000)
    monkeypatch.setattr("hf_mtl.data.files.MAX_LINE", 500_000)


def refused(path, cause):
    for read in (read_table, lambda path: list(read_batches(path))):
        with pytest.raises(UserError, match=cause) as error:
            read(path)
        assert path.name in str(error.value)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt", "a.conll", "a.jsonl", "a.csv.gz", "a.jsonl.gz"])
def test_an_endless_line(tmp_path, name):
    content = b"{}\n" + b"x" * 2_900_000
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    refused(tmp_path / name, "line 2: the line is too long")


def test_a_json_document_may_be_one_long_line(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "x" * 1000}] * 600))
    assert len(read_table(tmp_path / "a.json")) == 600


@pytest.mark.parametrize("name", ["a.csv.gz", "a.txt.xz", "a.conll.zst", "a.json.gz", "a.parquet.gz", "a.xlsx.gz"])
def test_a_compressed_file_of_endless_rows(tmp_path, name):
    compress = {"gz": gzip, "xz": lzma, "zst": zstd}[name.rpartition(".")[2]].compress
    (tmp_path / name).write_bytes(compress(b"a\n" * 3_000_000))
    refused(tmp_path / name, "unpacks to more than 3,000,000 bytes")


@pytest.mark.parametrize(("name", "item"), [("a.txt.gz", b"\n"), ("a.json.gz", b"{},"), ("a.json.gz", b"[],")])
def test_tiny_rows_count_for_more_than_their_text(tmp_path, name, item):
    (tmp_path / name).write_bytes(gzip.compress(b"[" + item * 100_000 + b"{}]"))
    refused(tmp_path / name, "unpacks to more")


def test_a_large_file_that_compresses_as_text_does_is_read(tmp_path):
    rows = "".join(f"the parcel number {n} came late again and again\n" for n in range(80_000))
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(rows.encode(), 1))
    assert len(rows) > 3_000_000 and len(read_table(tmp_path / "a.txt.gz")) == 80_000


def test_endless_separators(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "," * 20_000)
    refused(tmp_path / "a.csv", "line 2: the row has more than 10,000 columns")


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_json_with_a_key_for_each_row(tmp_path, layout):
    rows, columns = [{f"k{n}": 1} for n in range(1000)], {f"k{n}": {str(n): 1} for n in range(1000)}
    (tmp_path / "a.json").write_text(json.dumps(rows if layout == "rows" else columns))
    refused(tmp_path / "a.json", "1,000 rows and 1,000 different keys")


def workbook(path, **cells):
    book = Workbook()
    for row in (["text", "label"], ["good", "pos"], ["bad", "neg"]):
        book.active.append(row)
    for name, value in cells.items():
        book.active[name] = value
    book.save(path)
    return path


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, change(content) if name.endswith("sheet1.xml") else content)
    return path


def test_a_stray_cell_far_from_the_table(tmp_path):
    refused(workbook(tmp_path / "a.xlsx", XFD5000="x"), "cell XFD5000: its column has no name")
    refused(workbook(tmp_path / "a.xlsx", XFD1="x", A5000="y"), "row 5000: the file unpacks to more")
    assert len(read_table(workbook(tmp_path / "a.xlsx", A5000="y"))) == 3


def test_a_workbook_that_unpacks_without_end(tmp_path):
    path = tmp_path / "a.xlsx"
    refused(rewrite(workbook(path), lambda xml: xml + b" " * 4_000_000), "unpacks to more")
    refused(workbook(path, **{f"XFD{row}": " " for row in range(4, 60)}), r"cell XFD\d+: the file unpacks to more")
    with pytest.raises(UserError, match="beyond row 1,048,576"):
        read_table(rewrite(workbook(path), lambda xml: xml.replace(b'<row r="3"', b'<row r="99999999999"')))


LONG = ["x" * 10_000] * 1000


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (pa.repeat(0, 1_000_000), {}),
        ([[0] * 1_000_000], {}),
        (LONG, {}),
        ([[{"content": text}] for text in LONG], {}),
        (LONG, {"use_dictionary": False, "compression": "zstd", "data_page_size": 1 << 30}),
        (LONG, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        (pa.array(map(str.encode, LONG), pa.binary(10_000)), {}),
    ],
)
def test_parquet_that_repeats_a_value(tmp_path, cells, options):
    pq.write_table(pa.table({"notes": cells}), tmp_path / "a.parquet", **options)
    refused(tmp_path / "a.parquet", "column 'notes.*unpacks to more")


def test_measuring_parquet_copes_with_every_sort_of_text(tmp_path):
    texts = [f"text {n}" for n in range(50)]
    columns = {str(kind): pa.array(texts, kind) for kind in (pa.string(), pa.large_string(), pa.string_view())}
    columns |= {"json": pa.array(["{}"] * 50, pa.json_()), "coded": pa.array(texts).dictionary_encode()}
    columns |= {"chat": [[{"turn": 1, "content": text}] for text in texts], "none": pa.nulls(50, pa.string())}
    columns |= {"map": pa.array([[(text, 1)] for text in texts], pa.map_(pa.string(), pa.int8()))}
    columns |= {"notes": pa.array([[(1, text)] for text in texts], pa.map_(pa.int8(), pa.string()))}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=20, dictionary_pagesize_limit=50)
    assert list(read_table(tmp_path / "a.parquet")["string"]) == texts


def test_many_rows_times_many_labels(monkeypatch):
    monkeypatch.setattr("hf_mtl.tasks.kinds.multi_label.MAX_TARGETS", 500)
    data = as_dataset([{"text": "a", "labels": [f"t{n % 20}", "all"]} for n in range(40)])
    with pytest.raises(UserError, match="40 rows with 21 different labels"):
        resolve_task(Task("t"), data)
    assert len(resolve_task(Task("t", labels=["all", *(f"t{n}" for n in range(20))]), data).labels) == 21
