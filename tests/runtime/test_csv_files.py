"""Text in a CSV file stays text in a spreadsheet."""

import csv
import io

import pytest

from coatformer.runtime.csv_files import encode_csv


def parse_csv(content, delimiter=","):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""), delimiter=delimiter))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-A1", "@SUM(A1)", " =1", "＝1"])
def test_formula_gets_an_apostrophe_and_a_negative_number_does_not(text):
    assert parse_csv(encode_csv([[text, -1.5, None]])) == [[f"'{text}", "-1.5", ""]]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_cell_is_a_formula_with_any_delimiter(delimiter):
    rows = parse_csv(encode_csv([["a", "b;=1+1", "c\t=1+1", "d\n=1+1", "\t=1", "e,=1+1"]]), delimiter)
    assert not [cell for row in rows for cell in row if cell.strip().startswith("=")]


def test_other_text_is_unchanged():
    row = ['a "b", c', "two\nlines", "a-b=c", "猫"]
    assert parse_csv(encode_csv([row])) == [row]


def test_only_non_ascii_content_has_a_byte_order_mark():
    assert encode_csv([["file", 1]]) == b"file,1\r\n"
    assert encode_csv([["é\udcff"]]) == b"\xef\xbb\xbf\xc3\xa9\\udcff\r\n"
