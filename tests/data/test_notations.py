"""The ways in which files write values: each gives the right value, or a refusal that names the place."""

import datetime as dt
import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lipreg.data import NoisyDataModule
from lipreg.data.examples import Columns
from lipreg.data.tables import read_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS = 120


def table(x=lambda i: i % 37, y=lambda i: ["yes", "no"][i % 2], sep=",", rows=ROWS):
    lines = [["age", "x", "city", "y"], *([20 + i % 50, x(i), ["Zürich", "Oslo"][i % 2], y(i)] for i in range(rows))]
    return "".join(sep.join(map(str, line)) + "\r\n" for line in lines)


def saved(text, name="table.csv"):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return name


def read(text):
    return read_table(saved(text), Columns("y"))


def ready(source, **options):
    data = NoisyDataModule(source, target="y", standardize=False, val_split=0, test_split=0, **options)
    data.setup()
    return data


def day(year, month, number):
    return (dt.date(year, month, number) - dt.date(1970, 1, 1)).days


VALUES = {
    "a unit": (lambda i: f"{50 + i % 60} kg", lambda i: 50 + i % 60),
    "a unit, never repeated": (lambda i: f"{50 + i / 4} kg", lambda i: 50 + i / 4),
    "a unit like an exponent": (lambda i: f"{i}E-1 m²", lambda i: i / 10),
    "a currency's code": (lambda i: f"EUR {50 + i % 60}.50", lambda i: 50.5 + i % 60),
    "a currency's sign": (lambda i: f"₹{50 + i % 60}.50", lambda i: 50.5 + i % 60),
    "brackets": (lambda i: f"${i}.50" if i % 5 else f"(${i}.50)", lambda i: (i + 0.5) * (1 if i % 5 else -1)),
    "times": (lambda i: f"{i % 24:02}:30", lambda i: (i % 24 + 0.5) / 24),
    "times with PM": (lambda i: f"{1 + i % 11}:00 PM", lambda i: (13 + i % 11) / 24),
    "named months": (lambda i: f"{1 + i % 28}-{['Jan', 'Feb'][i % 2]}-24", lambda i: day(2024, 1 + i % 2, 1 + i % 28)),
    "named months first": (lambda i: f'"March {1 + i % 28}, 2024"', lambda i: day(2024, 3, 1 + i % 28)),
    "year first": (lambda i: f"2024/{1 + i % 9}/{1 + i % 7}", lambda i: day(2024, 1 + i % 9, 1 + i % 7)),
    "year first, padded": (lambda i: f"2024/{1 + i % 9:02}/{1 + i % 7:02}", lambda i: day(2024, 1 + i % 9, 1 + i % 7)),
    "day first": (lambda i: f"{1 + i % 28:02}/02/2024", lambda i: day(2024, 2, 1 + i % 28)),
    "day first, with points": (lambda i: f"{1 + i % 28}.2.24 12:00", lambda i: day(2024, 2, 1 + i % 28) + 0.5),
    "month first": (lambda i: f"2/{1 + i % 28}/2024", lambda i: day(2024, 2, 1 + i % 28)),
}


@pytest.mark.parametrize("name", VALUES)
def test_amounts_and_dates_are_one_feature(name):
    write, value = VALUES[name]
    assert read(table(write)).x["x"].tolist() == pytest.approx([value(i) for i in range(ROWS)], rel=1e-12)


NUMBER_LAST = "y,a,x\n" + "".join(f"{'ab'[i % 2]},{i % 9},{50000 + i}\n" for i in range(ROWS))
REFUSED = {
    "a unit on a few": (table(lambda i: f"{i}" + " kg" * (i % 10 == 0)), "Column 'x', row 3: '1' cannot be read"),
    "a unit on most": (table(lambda i: f"{i % 5}" + " kg" * (i % 10 < 6)), "Column 'x', row 8: '1' cannot be read"),
    "two units": (table(lambda i: f"{i % 30} {['kg', 'lb'][i % 2]}"), "row 2: '0 kg' may be an amount or a code"),
    "two currencies": (table(lambda i: f"{'$€'[i == 5]}{i}"), "row 7: '€5' cannot be read"),
    "a percent sign missing": (table(lambda i: f"{i}" + "%" * (i != 5)), "row 7: '5' cannot be read"),
    "feet and inches": (table(lambda i: f"{4 + i % 3} ft {i % 11} in"), "'4 ft 0 in' may be an amount"),
    "a rare currency": (table(lambda i: f"ZAR {50 + i % 30}"), "row 2: 'ZAR 50' may be an amount or a code"),
    "a local currency sign": (table(lambda i: f"Rp{50 + i % 30}"), "row 2: 'Rp50' may be an amount or a code"),
    "a day or a year": (table(lambda i: f"Jan-{1 + i % 28}"), "row 2: 'Jan-1' may be an amount"),
    "versions": (table(lambda i: ["1.2.10", "2.0.1", "beta"][i % 3]), "Column 'x', row 2: '1.2.10' cannot be read"),
    "no order shown": (table(lambda i: f"{1 + i % 12}/01/2024"), "row 3: '2/01/2024' .* any order"),
    "both orders": (
        table(lambda i: "01/13/2024" if i == 5 else f"{13 + i % 9}/01/2024"),
        "row 7: '01/13/2024' is no valid date",
    ),
    "a short year first": (table(lambda i: f"24/02/{1 + i % 28:02}"), "row 2: '24/02/01' .* any order"),
    "no such day": (table(lambda i: f"2023-02-{1 + i % 29}"), "row 30: '2023-02-29' is no valid date"),
    "thousands points": (table(lambda i: f"2.{i:03}" if i % 2 else 900, sep="\t"), "Column 'x': '2.001' could be"),
    "a label cut off": (table(rows=ROWS - 1)[:-3], "'ye', which seems to be 'yes' cut off"),
    "cells cut off": (table()[:-12], "last line of table.csv seems to be cut off"),
    "a number cut off": (NUMBER_LAST[:-4], "seems to be cut off"),
    "a whole cell cut off": (NUMBER_LAST[:-7], "seems to be cut off"),
    "a stray full stop": (table(y=lambda i: "yes." if i == 7 else ["yes", "no"][i % 2]), r"\['yes', 'yes\.'\]"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_one_reading_is_refused_by_name(name):
    text, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_whole_file_needs_no_last_line_break():
    assert read(NUMBER_LAST[:-1]).x["x"].iloc[-1] == 50000 + ROWS - 1


def test_a_target_with_a_unit_is_continuous_unless_it_has_few_values():
    assert read(table(y=lambda i: f"{50 + i % 60} kg")).y.tolist() == [50 + i % 60 for i in range(ROWS)]
    assert ready(saved(table(y=lambda i: f"{3 + i % 3}G"))).classes == ["3G", "4G", "5G"]
    assert ready(saved(table(y=lambda i: ["None", "Mild", "Severe"][i % 3]))).classes == ["Mild", "None", "Severe"]


def test_codes_stay_categories():
    for write in (lambda i: f"SKU {i % 30}", lambda i: ["1st", "2nd", "3rd"][i % 3], lambda i: f"{i % 9}0-{i % 9}9"):
        assert read(table(write)).x["x"].tolist() == [write(i) for i in range(ROWS)]


def test_a_repeated_header_is_no_row_in_a_table_of_text():
    examples = read("a,b,y\n" + ("p,r,yes\nq,s,no\n" * 3 + "a,b,y\n") * 2)
    assert (examples.x["a"].tolist(), examples.y.tolist()) == (["p", "q"] * 6, ["yes", "no"] * 6)


def test_a_decimal_mark_is_found_however_late_and_below_a_line_that_names_the_separator():
    x = read("sep=;\r\n" + table(lambda i: "1,5" if i == 79_000 else i % 7, sep=";", rows=80_000)).x["x"]
    assert x.iloc[78_999:79_002].tolist() == [4, 1.5, 6]


WORDS = ["Zürich", "São Paulo", "€", "Ærø", "l\u2019été", "½", "ß", "£", "\u2013x", "°C", "É"]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=5), st.sampled_from(["utf-8", "utf-16", "cp1252"]))
def test_text_comes_through_each_encoding(words, encoding):
    content = ("x,y\n" + "".join(f"{word},1\n" for word in words)).encode(encoding)
    assert read_table(saved(content), Columns("y", categorical=("x",))).x["x"].tolist() == words


def test_a_workbook_is_read_from_the_sheet_that_holds_the_table():
    cells = {"x": [1.234, "2,5", "n/a"], "when": pd.to_datetime(["1970-01-02", "1970-02-01", None]), "y": [0, 1, 0]}
    with pd.ExcelWriter("book.xlsx") as book:
        pd.DataFrame({"column": ["y"], "meaning": ["the label"]}).to_excel(book, sheet_name="notes", index=False)
        pd.DataFrame(cells).to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
    np.testing.assert_array_equal(read_table("book.xlsx", Columns("y")).x, [[1.234, 1], [2.5, 31], [np.nan, np.nan]])
    with pd.ExcelWriter("book.xlsx", mode="a") as book:
        pd.DataFrame(cells).to_excel(book, sheet_name="more", index=False, startcol=1)
    with pytest.raises(ValueError, match="Sheets 'data' and 'more'"):
        read_table("book.xlsx", Columns("y"))
    with pytest.raises(ValueError, match=r"book\.xlsx is not a well-formed table"):
        read_table(saved("x,y", "book.xlsx"), Columns("y"))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("13/02/2024", "01/02/2024", day(2024, 2, 1)),
        ("02/13/2024", "01/02/2024", day(2024, 1, 2)),
        ("2024-02-13", "01/02/2024", "any order"),
        ("2024-02-13", "45000", "'45000' is no date, as in training"),
        ("5", "2024-02-13", "is no number, as in training"),
        ("5 kg", "7", 7),
        ("5 kg", "7 lb", "'7 lb' cannot be read"),
        ("5", "$7", 7),
        ("5", "7k", "'7k' cannot be read"),
        ("5%", "7%", 0.07),
        ("5%", "7", "could be a percentage"),
        ("5", "7%", "'7%' cannot be read"),
    ],
)
def test_a_new_row_is_read_in_the_notation_of_the_training_rows(old, new, expected):
    data = ready(saved(f"x,y\n{old},a\n{old},b\n"))
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            data.transform(saved(f"x\n{new}\n"))
    else:
        assert data.transform(saved(f"x\n{new}\n")).item() == pytest.approx(expected)


PANDAS_MISSING = ["", "NA", "N/A", "n/a", "None", "null", "NULL", "nan", "-NaN", "#N/A", "#NA", "<NA>", "1.#IND"]
CELLS = {
    "number": ["1", "2.5", "-3", "1e3", "007", "0.125", " 4"],
    "money": ["$1.50", "2", '"$1,234.50"', "-"],
    "weight": ["5 kg", "6.125 kg"],
    "date": ["2024-01-02", "2024/3/4", "5-Jan-24"],
    "text": ["a", "b", "none", "New\xa0York", "New York", "1", "?"],
    "flag": ["true", "FALSE", "True"],
    "code": ["007", "08", "1.50", "3.0", "1e2", "12345678901234567890"],
}


@settings(max_examples=30)
@given(st.data(), st.booleans())
def test_a_row_gets_the_same_features_from_the_file_and_from_pandas_reading_of_it(choices, trained_on_file):
    def text(rows):
        return (
            ",".join([*CELLS, "y"]) + "\n" + "".join(",".join([*row, "ab"[i % 2]]) + "\n" for i, row in enumerate(rows))
        )

    row = st.tuples(*(st.sampled_from(cells) | st.sampled_from(PANDAS_MISSING) for cells in CELLS.values()))
    new = choices.draw(st.lists(row, min_size=1, max_size=4))
    old = text([*([cells[i % len(cells)] for cells in CELLS.values()] for i in range(14)), *new])
    with warnings.catch_warnings(action="ignore"):
        data = ready(saved(old) if trained_on_file else pd.read_csv(io.StringIO(old)), categorical="code")
        path = saved(text(new))
        from_file = data.transform(path)
        torch.testing.assert_close(data.transform(pd.read_csv(path)), from_file)
    assert {*map(tuple, from_file.tolist())} <= {*map(tuple, data.train.x.tolist())}


def test_a_number_that_pandas_made_of_two_categories_is_refused():
    data = ready(saved("x,y\n1.1,a\n1.10,b\n"), categorical="x")
    assert data.transform("table.csv").tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match=r"Column 'x', row 0: '1\.1' is a number, which several categories spell"):
        data.transform(pd.read_csv("table.csv"))
