import datetime

import pytest
from openpyxl import Workbook

from hf_mtl.data.reading import read_table
from hf_mtl.data.row_numbers import rows_in
from hf_mtl.errors import UserError

TABLE = [["text", "label"], ["good", "pos"], ["bad", "neg"]]
CLEAN = {"text": ["good", "bad"], "label": ["pos", "neg"]}


def workbook(**sheets):
    book = Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


@pytest.fixture
def read(tmp_path):
    def save_and_read(book):
        book.save(tmp_path / "a.xlsx")
        return read_table(tmp_path / "a.xlsx")

    return save_and_read


def test_a_title_margins_and_other_sheets_are_passed_over(read):
    shifted = [[None, "Survey 2024"], [], *([None, *row] for row in TABLE[:2]), [], [None, *TABLE[2]]]
    table = read(workbook(notes=[["Collected in March"]], data=shifted, spare=[]))
    assert table.to_dict() == CLEAN
    assert rows_in(table, [1]) == "row 1 (counting from 0; line 6)"


def test_cells_read_as_they_are_shown(read):
    cells = ["007", "NA", 7, 3.5, True, datetime.datetime(2024, 1, 2), "a_x000D_\nb", "'=1", 7]
    book = workbook(data=[["text"], *([cell] for cell in cells)])
    book["data"]["A10"].number_format = "000"
    assert list(read(book)["text"]) == ["007", "NA", "7", "3.5", "TRUE", "2024-01-02", "a\r\nb", "'=1", "007"]


def test_several_tables_are_refused_unless_hidden(read):
    book = workbook(old=[*TABLE, ["fine", "pos"]], new=TABLE)
    with pytest.raises(UserError, match=r"several sheets \(old, new\)"):
        read(book)
    book["old"].sheet_state, book.active = "hidden", 1
    assert read(book).to_dict() == CLEAN


def test_an_uncalculated_formula_is_not_a_blank(read):
    with pytest.raises(UserError, match="cell B4: the formula has no stored result"):
        read(workbook(data=[*TABLE, ["fine", "=B2"]]))


def test_an_empty_workbook(read):
    with pytest.raises(UserError, match="has no rows"):
        read(workbook(data=[]))
