import pandas as pd
import pytest

from hf_mtl import Task, UserError
from hf_mtl.data.reading import as_dataset, read_table
from hf_mtl.training.task_data import resolved_tasks

TEXTS = [f"the parcel number {n} came late again" for n in range(8)]
CLASSES = "".join(f"{text},{['pos', 'neg'][n % 2]}\n" for n, text in enumerate(TEXTS))
SCORES = "".join(f"{text},{n / 2}\n" for n, text in enumerate(TEXTS))
PAIRS = "".join(f"{text},das Paket {n} kam wieder zu spät\n" for n, text in enumerate(TEXTS))


@pytest.fixture
def read(tmp_path):
    def write_and_read(text):
        (tmp_path / "a.csv").write_text(text)
        return read_table(tmp_path / "a.csv")

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        "Ann Example of 4 Mill Lane wants a refund,neg\n" + CLASSES,
        "Ann Example of 4 Mill Lane wants a refund,unique\n" + CLASSES,
        "Thanks,POS\n" + CLASSES,
        "这个水壶用了一周就漏水,差评\n" + CLASSES,
        "Late again,4.25\n" + SCORES,
        "Go.,Geh.\n" + PAIRS,
        "Apa kabar,id\nHello there,en\nTerima kasih,id\n",
        "Lid cracked,rare\n" + CLASSES * 20 + "Jug cracked,rare\n",
        "\n".join(TEXTS),
        "".join(f"review_{n},{row}\n" for n, row in enumerate(CLASSES.splitlines())),
    ],
)
def test_a_first_row_of_data_is_refused(read, text):
    with pytest.raises(UserError, match="line 1: this is data, not a header"):
        read(text)


@pytest.mark.parametrize(
    ("header", "body"),
    [
        ("Beitrag,Urteil", CLASSES),
        ("评论内容,情感", CLASSES),
        ("0,1", SCORES),
        ("message,pos", CLASSES),
        ("Feedback,Verdict", CLASSES + "feedback,pos\n"),
        ("What did you think of the delivery?,Would you order again?", CLASSES),
        ("What did you think of the delivery?,Stars", SCORES),
        ("review_body,2024", SCORES),
        ("English sentence,German sentence", PAIRS),
    ],
)
def test_unusual_names_are_still_a_header(read, header, body):
    table = read(f"{header}\n{body}")
    assert (table.column_names, len(table)) == (header.split(","), body.count("\n"))


def test_a_row_that_pandas_took_for_the_header(tmp_path):
    (tmp_path / "a.csv").write_text(CLASSES)
    data = {"t": as_dataset(pd.read_csv(tmp_path / "a.csv"))}
    with pytest.raises(UserError, match="this is data, not a header"):
        resolved_tasks([Task("t")], data, {})
