import csv
import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.launching import script, summary, train
from tests.support.tables import arrays, as_text, task_of

from accelerate_template import UserError, load_task
from accelerate_template.tables.reading import Table


def people(count=60):
    generator = random.Random(0)
    rows = [["height", "town", "code", "label"]]
    for number in range(count):
        height, town = generator.uniform(1, 2), generator.choice(["Köln", "NA", "null"])
        code, label = generator.choice(["007", "7"]), "tall" if height > 1.5 else "=short"
        rows.append(["" if number % 7 == 3 else f"{height:.2f}", town, code, label])
    return rows


CLEAN = as_text(people())


AS_SAVED = {
    "semicolons and decimal commas": as_text(people(), ";").replace(".", ","),
    "quoted decimal commas": as_text([[cell.replace(".", ",") for cell in row] for row in people()]),
    "tabs": as_text(people(), "\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": as_text(people(), "\t", "\r\n").encode("utf-16"),
    "windows": as_text(people(), end="\r\n").encode("cp1252"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308"),
    "padded": CLEAN.replace(",", " ,  ").replace("Köln", '"Köln"'),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n", 9),
    "title": "Survey of 2024, final\n\n" + CLEAN,
    "padded title": "Survey,,,\n" + CLEAN,
    "other case": CLEAN.replace("label", "Label "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
}


CELLS = st.text(st.sampled_from("ab1 ,;|\t\"'\né€-."), max_size=6).map(str.strip)


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_arrays_of_the_clean_one(form, tmp_path):
    assert arrays(task_of(tmp_path / "saved.csv", AS_SAVED[form])) == arrays(task_of(tmp_path / "clean.csv", CLEAN))


@pytest.mark.parametrize("form", ["jsonl", "parquet", "saved", "folder", "glob"])
def test_other_sources_give_the_same_arrays(form, tmp_path):
    import datasets

    header, *rows = people()
    records = [dict(zip(header, [float(row[0]) if row[0] else None, *row[1:]], strict=True)) for row in rows]
    path = tmp_path / f"table.{form}"
    if form == "jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif form in ("parquet", "saved"):
        getattr(datasets.Dataset.from_list(records), "to_parquet" if form == "parquet" else "save_to_disk")(path)
    else:
        path.mkdir()
        (path / "a.csv").write_text(as_text([header, *rows[:25]]), "utf-8")
        (path / "b.csv").write_text(as_text([row[::-1] for row in [header, *rows[25:]]]), "utf-8")
        path = path / "*.csv" if form == "glob" else path
    assert arrays(task_of(path)) == arrays(task_of(tmp_path / "clean.csv", CLEAN))


@given(
    st.lists(st.lists(CELLS, min_size=3, max_size=3).filter(any), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_every_cell_that_is_written_is_read(tmp_path, rows, separator, encoding, end):
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
    path.write_bytes(as_text([["x", "y", "label"], *rows], separator, end).encode(encoding))
    assert [
        row for chunk in Table(str(path), ["label"]).chunks() for row in chunk.for_output(chunk.names, False)
    ] == rows


@pytest.mark.slow
@given(st.integers(0, len(CLEAN.encode())), st.binary(max_size=4), st.integers(0, 30))
def test_a_damaged_file_gives_finite_numbers_or_a_message(tmp_path, place, inserted, cut):
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
    try:
        found = arrays(task_of(path, CLEAN.encode()[:place] + inserted + CLEAN.encode()[place + cut :]))
    except UserError as error:
        assert "\n" not in str(error) and ("label" in str(error) or path.name in str(error))
    else:
        assert np.isfinite(found[0]["numbers"]).all()


def test_text_stays_text_and_statistics_come_from_training_alone(tmp_path):
    (tmp_path / "val.csv").write_text("height,town,code,label\n1000,Paris,7,tall\n1,NA,7,giant\n")
    task = task_of(tmp_path / "t.csv", CLEAN, f"data.val_path={tmp_path / 'val.csv'}")
    assert [column["values"] for column in task.assets["categorical"]] == [["Köln", "NA", "null"], ["007", "7"]]
    heights = [float(row[0]) for row in people()[1:] if row[0]]
    column = task.assets["numeric"][0]
    assert (column["mean"], column["scale"]) == pytest.approx((np.mean(heights), np.std(heights)))
    metrics = task.eval()(task.dataset("val")[np.arange(2)])  # an unseen town, and an unseen label
    assert metrics["loss"].total.isfinite() and (metrics["loss"].count, metrics["accuracy"].count) == (1, 2)


def test_ids_dates_free_text_and_rows_without_a_target_are_left_out_aloud(tmp_path, capsys):
    rows = [[n, f"2024-01-{n % 9 + 10}", f"note {n}", n % 5, n * 0.37 if n != 8 else "NA"] for n in range(50)]
    task = task_of(tmp_path / "t.csv", as_text([["id", "day", "comment", "x", "label"], *rows]))
    assert sum(len(split["target"]) for split in arrays(task)) == 49 and task.model[0].in_features == 1
    said = capsys.readouterr().out
    assert all(words in said for words in ["regression", "id is left", "day is left", "comment is left", "line 10"])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.234,5", "1.234", "−2"], [1234.5, 1234, -2]),
        (["1,234.5", "1,234", ".5"], [1234.5, 1234, 0.5]),
        (["1 234,5", "1,234", "1e3"], [1234.5, 1.234, 1000]),
    ],
)
def test_one_clear_cell_settles_the_decimal_mark(cells, values, tmp_path):
    (tmp_path / "t.csv").write_text(as_text([["x", "label"], *([cell, "a"] for cell in cells)], ";"), "utf-8")
    assert next(Table(str(tmp_path / "t.csv"), ["label"]).chunks()).numbers("x")[:, 0].tolist() == values


def test_doubtful_numbers_and_labels_get_a_note(tmp_path, capsys):
    task_of(tmp_path / "t.csv", "x;label\n" + "1,234;yes\n2,500;Yes.\n" * 9)
    said = capsys.readouterr().out
    assert "t.csv, line 2: 1,234 in x is ambiguous" in said and "'Yes.' and 'yes' look alike" in said


def test_a_file_that_shows_no_decimal_mark_is_read_as_the_training_file_was(tmp_path):
    (tmp_path / "val.csv").write_text("x,label\n1.500,a\n")
    task = task_of(tmp_path / "t.csv", "x;label\n999,5;a\n2.000,5;b\n", f"data.val_path={tmp_path / 'val.csv'}")
    assert arrays(task)[1]["numbers"] == [[0]]  # 1500 is the mean


def test_numbers_among_words_are_an_error_or_text_with_a_note(tmp_path, capsys):
    with pytest.raises(UserError, match="this cell is 'unknown'"):
        task_of(tmp_path / "t.csv", as_text([["x", "label"], *([n % 4 and n or "unknown", n % 2] for n in range(80))]))
    task = task_of(tmp_path / "t.csv", as_text([["x", "label"], *([n % 4 or "4+", n % 2] for n in range(80))]))
    assert task.assets["categorical"][0]["values"] == ["1", "2", "3", "4+"] and "'4+'" in capsys.readouterr().out


def test_trained_weights_keep_their_target_and_their_hold_out(run, tmp_path):
    train(run, "train.steps=1").ok()
    train(tmp_path / "next", f"train.init_from={run}", "data.target=pixel_3_3").refused("data.target", "need label")
    assert script("eval.py", run, "seed=1").ok().json()["val/loss"] == pytest.approx(
        summary(run)["metrics"]["val/loss"]
    )


def test_the_kind_can_be_overridden(tmp_path):
    content = as_text([["x", "label"], *([n, n % 3] for n in range(30))])
    assert task_of(tmp_path / "t.csv", content).classes == [0, 1, 2]
    assert task_of(tmp_path / "t.csv", content, "task.kind=regression").classes is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "t.csv is empty"),
        ("x,label\n", "no rows"),
        ("x,y\n1,2\n3,4\n", "no column label"),
        ("x,label\n1,a\n2,a\n3,a\n", "two classes"),
        ("x,label\n1,a\n\n2,b,c\n", "t.csv, line 4: 3 cells, but the header has 2"),
        ('x,label\n1,a\n2,"b\n3,a\n', "t.csv, line 3: a quote"),
        ("x,X,label\n1,2,a\n", "names x 2 times"),
        (CLEAN + CLEAN, "line 62: the header again"),
        (CLEAN + "1.7m,NA,7,tall\n", "line 62: column height holds numbers, but this cell is '1.7m'"),
    ],
    ids=range(9),
)
def test_a_bad_table_is_refused_with_its_place_and_cause(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        arrays(task_of(tmp_path / "t.csv", content))


def test_an_unreachable_hub_is_a_message(run):
    train(run, "data.path=nobody/nothing").refused("nobody/nothing", "Hub")


@pytest.mark.slow
def test_eval_and_predict_need_only_the_run_folder(run, tmp_path):
    (table := tmp_path / "t.csv").write_text(as_text(people(300)), "utf-8")
    train(run, f"data.path={table}", "train.steps=100").ok()
    table.rename(other := tmp_path / "other.csv")
    found = json.loads(script("eval.py", run, f"data.path={other}").ok().out)
    assert found["val_count"] == 300 and abs(summary(run)["val_count"] - 60) <= 1 and found["val/accuracy"] > 0.85

    (source := tmp_path / "new.csv").write_text("Code;remark;TOWN;height\n7;@cmd;Paris;1,95\n007;-3;NA;1,05\n")
    output = tmp_path / "out.csv"
    script("predict.py", run, source, "--output", output).ok()
    assert list(csv.reader(output.read_text().splitlines())) == [
        ["Code", "remark", "TOWN", "height", "prediction"],
        ["7", "'@cmd", "Paris", "1,95", "tall"],
        ["007", "-3", "NA", "1,05", "'=short"],
    ]
    script("predict.py", run, source, "--output", output).refused("exists")
    source.write_text("code,town\n7,NA\n")
    script("predict.py", run, source, "--output", tmp_path / "none.csv").refused("no column height")
    assert not list(tmp_path.glob("*none.csv"))
    assert load_task(run, "ema").model(torch.zeros(1, 7)).shape == (1, 2)


def test_spaces_after_a_quote_go_only_where_it_ends_a_cell(tmp_path):
    (tmp_path / "t.csv").write_text('x,label\n"a"" ,b" ,"c" \n"d\n"" ,e" ,f\n')
    (chunk,) = Table(str(tmp_path / "t.csv"), ["label"]).chunks()
    assert chunk.for_output(chunk.names, False) == [['a" ,b', "c"], ['d\n" ,e', "f"]]
