import random

import pytest

from hf_mtl.data.reading import read_table
from hf_mtl.data.row_numbers import rows_in


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, name="a.conll"):
        (tmp_path / name).write_bytes(text.encode())
        return read_table(tmp_path / name)

    return write_and_read


def test_four_columns_with_document_marks_and_comments(read):
    table = read("-DOCSTART- -X- -X- O\n\n# id = 1\nEU NNP B-NP B-ORG\nvotes VBZ B-VP O\n\n\n# SYM O O\n1 CD B-NP O")
    assert table.to_dict() == {
        "tokens": [["EU", "votes"], ["#", "1"]],
        "column_2": [["NNP", "VBZ"], ["SYM", "CD"]],
        "column_3": [["B-NP", "B-VP"], ["O", "B-NP"]],
        "tags": [["B-ORG", "O"], ["O", "O"]],
    }
    assert rows_in(table, [0, 1]) == "rows 0, 1 (counting from 0; lines 4, 8)"


def test_universal_dependencies(read):
    words = [("1-2", "don't", "_"), ("1", "do", "AUX"), ("2", "n't", "PART"), ("2.1", "go", "VERB")]
    lines = ["# text = don't", *("\t".join([number, word, "_", tag, *"______"]) for number, word, tag in words)]
    (row,) = read("\n".join(lines), "a.conllu")
    assert (row["tokens"], row["upos"]) == (["do", "n't"], ["AUX", "PART"])


def test_word_numbers_are_dropped_and_tags_are_optional(read):
    assert read("1\tin\tO\n2\tNew York\tB-LOC\n").to_list() == [{"tokens": ["in", "New York"], "tags": ["O", "B-LOC"]}]
    assert read("1\tO\n\n1\tO\n").to_dict() == {"tokens": [["1"], ["1"]], "tags": [["O"], ["O"]]}
    assert read("a\nb\n\nc\n").to_dict() == {"tokens": [["a", "b"], ["c"]]}


def test_random_sentences_round_trip(read):
    rng = random.Random(0)
    for _ in range(60):
        words = ["#", "#tag", "=", '"', "1", "NA", "é", "\u00a0", "\u200b", "a\u2028b"]
        tokens = [rng.choices(words, k=rng.randint(1, 4)) for _ in range(3)]
        tags = [rng.choices(["O", "B-x"], k=len(sentence)) for sentence in tokens]
        gap, end = rng.choice([" ", "  ", "\t"]), rng.choice(["\n", "\r\n"])
        blocks = [end.join(map(gap.join, zip(*pair, strict=True))) for pair in zip(tokens, tags, strict=True)]
        assert read((end * rng.randint(2, 3)).join(blocks)).to_dict() == {"tokens": tokens, "tags": tags}


@pytest.mark.parametrize("numbers", [(0, 1, 0), (1, 2, 3), (1, 3, 1)])
def test_word_numbers_may_start_anywhere(read, numbers):
    table = read("{}\tEU\tB-ORG\n{}\tvotes\tO\n\n{}\t7\tO\n".format(*numbers))
    assert table.to_dict() == {"tokens": [["EU", "votes"], ["7"]], "tags": [["B-ORG", "O"], ["O"]]}


def test_a_word_that_looks_like_a_range_stays(read):
    assert read("".join(f"{word}{' _' * 8} O\n" for word in ("won", "2-1")))[0]["tokens"] == ["won", "2-1"]


WORDS, NAMES = ["Club", "Selby", "won"], ["B-ORG", "I-ORG", "O"]


@pytest.mark.parametrize(
    "columns",
    [
        [NAMES, WORDS],
        [NAMES, WORDS, ["NN", "NNP", "VBD"]],
        ["123", WORDS, NAMES, ["O", "B-ORG", "O"]],
        ["123", WORDS, NAMES, "OOO"],
        ["123", WORDS, NAMES, "---", ["ann", "ann", "-"]],
        [WORDS, ["B-NP", "I-NP", "B-VP"], NAMES],
    ],
)
def test_words_and_outer_tags_are_found_wherever_they_stand(read, columns):
    (row,) = read("\n".join(map("\t".join, zip(*columns, strict=True))))
    assert (row["tokens"], row["tags"]) == (WORDS, NAMES)


def test_parts_of_speech_before_the_words(read):
    words = [f"word{n}" for n in range(40)]
    tags = ["NN", "VB"] * 20
    assert read("\n".join(map(" ".join, zip(tags, words, strict=True))))[0] == {"tokens": words, "tags": tags}
