import gzip
import io
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lipreg.data import NoisyDataModule, memory
from lipreg.data.examples import Columns
from lipreg.data.numbers import parse_numbers
from lipreg.data.tables import read_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PLAIN = "income,city,label\n1234.5,Zürich,yes\n-20.25,New York,no\n,Zürich,no\n7,,yes\n"
VARIANTS = {
    "plain": PLAIN,
    "Windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "tabs": PLAIN.replace(",", "\t"),
    "semicolons and decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": PLAIN.replace("1234.5", '"1.234,5"').replace("-20.25", '"-20,25"'),
    "thousands and currency": PLAIN.replace("1234.5", '"$1,234.50"').replace("-", "\N{MINUS SIGN}"),
    "title and empty rows": "Survey of label,,\n\nsep=,\n" + PLAIN.replace("no\n", "no\n,,\n\n"),
    "spaces": PLAIN.replace(",", " , "),
    "trailing separators": PLAIN.replace("\n", ",\n"),
    "trailing separators in the body": PLAIN.replace("yes\n", "yes,\n").replace("no\n", "no,\n"),
    "marks for missing": PLAIN.replace("\n,Z", "\nN/A,Z"),
    "no-break and invisible spaces": PLAIN.replace("New York", "New\xa0York\u200b"),
    "old Mac line ends": PLAIN.replace("\n", "\r"),
    "Windows-1252": PLAIN.encode("cp1252"),
    "UTF-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "units": PLAIN.replace("4.5", "4.5 kg").replace(".25", ".25kg").replace("7,", "7\xa0kg,"),
    "accounting": PLAIN.replace("1234.5", "EUR 1234.50").replace("-20.25", "(20.25)"),
    "two files joined": PLAIN.replace("no\n", "no\n\ufeffIncome,city,label\n", 1),
    "decomposed accents": PLAIN.replace("ü", "u\u0308", 1),
}


def csv(text):
    Path("table.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return "table.csv"


def ready(source, **options):
    data = NoisyDataModule(source, **{"target": "label", **options})
    data.setup()
    return data


def assert_is_plain(source):
    examples = read_table(source, Columns("label"))
    assert list(examples.x) == ["income", "city"]
    np.testing.assert_array_equal(examples.x["income"], [1234.5, -20.25, np.nan, 7])
    assert examples.x["city"].dropna().tolist() == ["Zürich", "New York", "Zürich"]
    assert examples.y.tolist() == ["yes", "no", "no", "yes"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_way_to_write_a_csv_gives_the_same_table(variant):
    assert_is_plain(csv(VARIANTS[variant]))


def test_gzip_parquet_workbooks_and_dataframes_give_the_same_table():
    frame = pd.read_csv(io.StringIO(PLAIN))
    frame.to_parquet("table.parquet")
    Path("table.csv.gz").write_bytes(gzip.compress(PLAIN.encode()))
    frame.to_excel("table.xlsx", index=False)
    before = frame.copy()
    for source in (
        frame,
        frame.convert_dtypes(),
        frame.astype(object),
        Path("table.parquet"),
        "table.csv.gz",
        "table.xlsx",
    ):
        assert_is_plain(source)
    pd.testing.assert_frame_equal(frame, before)


@settings(max_examples=25)
@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=4), st.sampled_from([",.", ".,", " ,", "'."]))
def test_grouped_numbers_are_read_exactly(cents, marks):
    text = pd.Series([f"{value / 100:,.2f}".translate(str.maketrans(",.", marks)) for value in cents])
    assert parse_numbers(text, marks[1])[0].tolist() == [value / 100 for value in cents]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (PLAIN, {"target": None}, "target must name a column, got None. The columns are: 'income', 'city', 'label'"),
        (PLAIN, {"target": "lable"}, "target must name a column, got 'lable'"),
        (PLAIN, {"drop": ["town"]}, "drop must name a column, got 'town'"),
        (PLAIN, {"drop": ["income", "city"]}, "no usable column"),
        (PLAIN.replace("7,", "about 7,"), {}, "Column 'income', row 5: 'about 7' cannot be read"),
        (PLAIN.replace("7,", '"7,5",'), {}, "Column 'income', row 5: '7,5' cannot be read"),
        (PLAIN.replace("7,", "inf,"), {}, "row 5: 'inf' is too large or infinite"),
        (PLAIN.replace("-20.25", "-20,25"), {}, "Row 3 of table.csv has more than the header's 3 cells"),
        (PLAIN.replace("1234.5", "1,234,5"), {}, "Row 2 of table.csv has more than"),
        (PLAIN.replace("7,", "7,7,7,"), {}, "not a well-formed table"),
        (PLAIN.replace("city", "income"), {}, "More than one column is named 'income'"),
        (b"x,label\n\x81,a\n", {}, "not text in UTF-8, UTF-16 or Windows-1252"),
        ("x;label\n1.234;a\n2.500;b\n", {}, "'1.234' could be a fraction or a number of thousands"),
        (
            "x,label\n01/02/2024,a\n02/02/2024,b\n",
            {},
            "row 2: '01/02/2024' is no valid date, or may be a date of any order",
        ),
        ("x,label\na,1\nb,2\nTotal,3\n", {}, "seems to sum up the others"),
        ("x,label\n" + "".join(f"1,{i % 25}\n" for i in range(50)), {}, "could be classes or amounts"),
        (PLAIN.replace(",,yes", ",,Yes"), {}, r"differ only in case or a full stop: \['Yes', 'yes'\]"),
        ("x,label\n", {}, "no row below its header"),
        ("x,label\n1,\n", {}, "no row with a value"),
        ("", {}, "the table is empty"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_place(text, options, message):
    with pytest.raises(ValueError, match=message):
        ready(csv(text), **options)


@pytest.mark.parametrize(("decimal", "expected"), [(".", [1.234, 2.5]), (",", [1234, 2500])])
def test_the_decimal_mark_can_be_given(decimal, expected):
    examples = read_table(csv("x;label\n1.234;a\n2.500;b\n"), Columns("label", decimal=decimal))
    assert examples.x["x"].tolist() == expected


def test_the_header_is_found_above_labels_of_its_own_name_and_on_very_long_lines():
    with pytest.warns(UserWarning, match="without a name"):
        assert read_table(csv(",x,spam\n0,1,ham\n1,2,spam\n"), Columns("spam")).y.tolist() == ["ham", "spam"]
    names = [f"{'x' * 1000}{i}" for i in range(150)]
    assert list(read_table(csv(",".join(names) + ",y\n" + "1," * 150 + "a\n"), Columns("y")).x) == names


def test_a_column_is_found_in_any_case_unless_that_is_ambiguous():
    examples = read_table(csv("ID,Zip,LABEL\n1,007,0\n2,07,1\n"), Columns("label", ("id",), ("zip",)))
    assert (examples.x.to_dict("list"), examples.y.tolist()) == ({"zip": ["007", "07"]}, [0, 1])
    with pytest.raises(ValueError, match="The columns are: 'Label', 'LABEL'"):
        read_table(csv("Label,LABEL\n0,1\n"), Columns("label"))


def test_stray_quotes_cannot_swallow_rows_but_a_cell_may_span_lines():
    with pytest.raises(ValueError, match=r"Row 3 of table\.csv opens a quote"):
        read_table(csv('x,note,label\n1,a,0\n2,"b,1\n3,c,0\n4,"d,1\n5,e,0\n'), Columns("label"))
    assert read_table(csv('x,note,label\n1,"a,\nb",0\n2,c,1\n'), Columns("label")).y.tolist() == [0, 1]


def test_new_rows_have_the_decimal_mark_of_the_old():
    data = ready(csv("x\tz\tlabel\n" + "".join(f"{i}.000,5\t{i}\t{i % 2}\n" for i in range(1, 21))))
    assert torch.equal(data.transform(csv("x\tz\n5.234\t1\n")), data.transform(pd.DataFrame({"x": [5234], "z": [1]})))


def test_dates_count_days_and_declared_categories_stay_text():
    table = read_table(csv("day,zip,y\n1970-01-02,007,1\n1970-02-01T12:00,7,2\n"), Columns("y", categorical=("zip",))).x
    assert (table["day"].tolist(), table["zip"].tolist()) == ([1, 31.5], ["007", "7"])


def test_rows_without_a_label_are_left_out_unless_the_label_is_declared():
    path = csv("x,label\n1,EU\n2,NA\n3,None\n")
    with pytest.warns(UserWarning, match="1 of 3 rows are left out, first row 3"):
        assert read_table(path, Columns("label")).y.tolist() == ["EU", "None"]
    assert read_table(path, Columns("label", categorical=("label",))).y.tolist() == ["EU", "NA", "None"]


def test_values_that_differ_in_case_stay_apart_in_a_feature_or_a_declared_target():
    with pytest.warns(UserWarning, match="'x' has values that differ only in case"):
        examples = read_table(csv("x,label\nb,a\nB,A\n"), Columns("label", categorical=("label",)))
    assert (examples.x["x"].tolist(), examples.y.tolist()) == (["b", "B"], ["a", "A"])


@pytest.fixture
def people():
    generator = np.random.default_rng(0)
    age = np.where(np.arange(60) % 10 == 0, np.nan, generator.normal(40, 10, 60))
    columns = {"age": age, "city": generator.choice(["a", "b"], 60), "member": generator.random(60) < 0.5}
    return pd.DataFrame({**columns, "label": ["no", "yes"] * 30})


def test_names_and_row_numbers_are_left_out_with_a_warning(people):
    people.assign(name=[f"person {i}" for i in range(60)]).to_csv("people.csv")
    with pytest.warns(UserWarning, match="without a name"), pytest.warns(UserWarning, match="'name' is left out"):
        assert ready("people.csv").feature_names == ["age", "city=a", "city=b", "member=False", "member=True"]


@pytest.mark.parametrize("name", ["Id", "customer_id", "PassengerId", "index", "Unnamed: 0"])
def test_an_identifier_cannot_give_away_the_target_of_a_sorted_table(people, name):
    table = people[["label"]].sort_values("label").assign(**{name: range(60)}, paid=range(60), shop_id=[1, 2, 3] * 20)
    with pytest.warns(UserWarning, match=f"'{name}' is left out"):
        assert ready(table).feature_names == ["paid", "shop_id"]


def test_categories_and_fill_values_come_from_training_rows_alone(people):
    numbered = ready(people.assign(age=range(60)), standardize=False)
    train, val = (split.x[:, 0].long().tolist() for split in (numbered.train, numbered.val))
    people.loc[val[0], ["age", "city"]] = np.nan, "unseen"
    data = ready(people, standardize=False, drop="member")
    assert data.feature_names == ["age", "city=a", "city=b"]
    assert data.val.x[0].tolist() == pytest.approx([people["age"][train].mean(), 0, 0])
    np.testing.assert_array_equal(data.train.x[:, 1:], pd.get_dummies(people["city"][train]))


def test_a_column_that_is_constant_in_training_cannot_swamp_the_others(people):
    data = ready(people.assign(gain=0.0))
    new = people.head(3).assign(gain=[0, 99_999, -99_999])
    assert data.transform(new)[:, data.feature_names.index("gain")].tolist() == [0, 1, -1]


def test_noise_stays_off_categories(people):
    clean, noisy = ready(people), ready(people, noise=2.0)
    assert (clean.train.x[:, 0] != noisy.train.x[:, 0]).all()
    assert torch.equal(clean.train.x[:, 1:], noisy.train.x[:, 1:])
    assert torch.equal(ready(people, drop="age", noise=2.0).train.x, clean.train.x[:, 1:])


def test_new_rows_are_prepared_like_the_old(people):
    data = ready(people)
    new = people.drop(columns="label").iloc[:, ::-1]
    x = data.transform(csv(new.to_csv(index=False).lower()))
    torch.testing.assert_close(x, data.transform(people))
    assert {*map(tuple, data.train.x.tolist())} < {*map(tuple, data.transform(new).tolist())}
    with pytest.raises(ValueError, match=r"lack the columns \['city'\]"):
        data.transform(new.drop(columns="city"))


@pytest.mark.parametrize("spelling", ["0{}", "{}.0"])
def test_new_rows_keep_their_categories_when_pandas_has_made_numbers_of_them(people, spelling):
    path = csv(people.assign(city=[spelling.format(i % 3) for i in range(60)]).to_csv(index=False))
    data = ready(path, categorical="city")
    assert torch.equal(data.transform(pd.read_csv(path)), data.transform(path))
    with pytest.warns(UserWarning, match="Column 'city': unknown values count as missing: '9'"):
        assert not data.transform(people.assign(city=[None, 9] * 30))[:, 1:4].any()
    with pytest.warns(UserWarning, match=r"columns \['city'\] have no value"):
        assert not data.transform(people.assign(city=None))[:, 1:4].any()


def test_a_continuous_target_is_standardized(people):
    data = ready(people.assign(label=np.linspace(1e5, 9e5, 60)))
    assert data.num_classes is None
    assert (float(data.train.y.mean()), float(data.train.y.std(correction=0))) == pytest.approx((0, 1), abs=1e-6)


def test_a_table_too_large_for_memory_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda: 4e6)
    text = "x,label\n" + "1,a\n" * 300_000
    os.truncate(csv(text), 10**9)
    Path("table.csv.gz").write_bytes(gzip.compress(text.encode()))
    frame = pd.read_csv(io.StringIO(text))
    frame.to_parquet("table.parquet")
    monkeypatch.delattr(pd, "read_csv")
    monkeypatch.delattr(pd, "read_parquet")
    for source in ("table.csv", "table.csv.gz", "table.parquet", frame):
        with pytest.raises(ValueError, match="is too large: it needs about"):
            ready(source)
