"""The way from a name to records, which all tasks share."""

import csv
import gzip
import json
import lzma
import os
import random
import tarfile
import zipfile
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.launching import TOY, curve, script, summary, train
from tests.support.streams import first
from tests.support.tables import arrays, as_text, task_of

from accelerate_template import UserError, find_files, load_config
from accelerate_template.readers import lines
from accelerate_template.readers import lines as line_reader
from accelerate_template.readers.records import Source
from accelerate_template.readers.sources import load_rows
from accelerate_template.readers.stream import Stream
from accelerate_template.tables import numbers


def flats(count=40):
    generator = random.Random(0)
    areas = [round(generator.uniform(300, 3000), 2) for _ in range(count)]
    rows = [[area, generator.choice(["Zürich", 'a "b"; c', "007"]), round(3 * area, 2)] for area in areas]
    return [["area", "town", "label"], *rows]


def as_json(rows):
    return "".join(json.dumps(dict(zip(rows[0], row, strict=True))) + "\n" for row in rows[1:])


def write_workbook(path, *sheets, hidden=(), merged="Z1:Z1"):
    def cell(value):
        is_text = isinstance(value, str)
        return f'<c t="inlineStr"><is><t>{escape(value)}</t></is></c>' if is_text else f"<c><v>{value}</v></c>"

    def links(kind, targets):
        listed = [f'<Relationship Id="s{n}" Type="{office}/{kind}" Target="{each}"/>' for n, each in enumerate(targets)]
        return f"<Relationships>{''.join(listed)}</Relationships>"

    office = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    files = [f"worksheets/{n}.xml" for n in range(len(sheets))]
    states = ["hidden" if n in hidden else "visible" for n in range(len(sheets))]
    merges = f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>'
    names = "".join(f'<sheet name="S{n}" state="{state}" r:id="s{n}"/>' for n, state in enumerate(states))
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("_rels/.rels", links("officeDocument", ["xl/workbook.xml"]))
        book.writestr("xl/workbook.xml", f'<workbook xmlns:r="{office}"><sheets>{names}</sheets></workbook>')
        book.writestr("xl/_rels/workbook.xml.rels", links("worksheet", files))
        for file, rows in zip(files, sheets, strict=True):
            sheet = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            book.writestr(f"xl/{file}", f"<worksheet><sheetData>{sheet}</sheetData>{merges}</worksheet>")


def cells(path, **options):
    return [record.cells for record in Source(str(path), **options)]


@pytest.mark.slow
@given(
    st.sampled_from(["csv", "csv", "tsv", "jsonl", "json", "parquet", "xlsx"]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["{}", "{:,}", "${:,.2f}", "{} €"]),
    st.booleans(),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([("", bytes), (".gz", gzip.compress), (".xz", lzma.compress)]),
)
def test_any_form_gives_the_clean_tables_arrays(
    tmp_path, kind, separator, encoding, style, commas, quoting, end, packing
):
    header, *rows = flats()
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}.{kind}"
    marks = str.maketrans(".,", ",." if commas else ".,")
    spelt = [[cell if isinstance(cell, str) else style.format(cell).translate(marks) for cell in row] for row in rows]
    records = [dict(zip(header, row, strict=True)) for row in rows]
    if kind == "xlsx":
        write_workbook(path, [["Read me first"]], [["Flats in 2024"], header, *rows], [["More notes"]])
    elif kind == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(records), path)
    else:
        text = {"jsonl": as_json([header, *rows]), "json": json.dumps(records, indent=1, ensure_ascii=False)}.get(kind)
        text = text or as_text([header, *spelt], separator, end, quoting)
        (path := path.with_name(path.name + packing[0])).write_bytes(packing[1](text.encode(encoding)))
    assert arrays(task_of(path)) == arrays(task_of(tmp_path / "clean.csv", as_text(flats())))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["BMI,town\n1,Zürich\n", "name\ncafé", "price\n5 €\n", "a,b\n1,2\n", "ID3;Größe\n"])
def test_short_files_are_decoded(text, encoding, tmp_path, capsys):
    (tmp_path / "t.txt").write_bytes(text.encode(encoding))
    assert "".join(lines.read_lines(tmp_path / "t.txt")) == text
    assert ("not in UTF-8" in capsys.readouterr().out) == (text.encode() not in text.encode(encoding))


@pytest.mark.parametrize("content", ["Zürich\n".encode() * 9 + b"\xff", "Привет\n".encode("cp1251")])
def test_an_encoding_that_may_be_wrong_is_named(content, tmp_path, capsys):
    (tmp_path / "t.txt").write_bytes(content)
    assert cells(tmp_path / "t.txt") and "t.txt is not in UTF-8, and is read as WINDOWS-1252" in capsys.readouterr().out


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.txt", b"plain\n" * 60 + b"Z\xfcrich\n", "t.txt, line 61: a byte does not fit utf-8"),
        ("t.txt", b"a\n" + b"x" * 9000, "t.txt, line 2: longer than the limit"),
        ("t.jsonl", b'{"text": "a"}\n\n{"text": "b",}\n', "t.jsonl, line 3 is not JSON"),
        ("t.json", b'[\n{"text": "a"},\n]', "t.json, line [23] is not JSON"),
        ("t.jsonl", b'{"text": "a"}\n{"content": "b"}\n', "t.jsonl, line 2 has no column text, only content"),
        ("t.jsonl", b'{"text": "a"}\n3\n', "t.jsonl, line 2: a record should be an object"),
        ("t.jsonl", b'{"text":' + b"[" * 4000 + b"]" * 4000 + b"}", "t.jsonl, line 1: nested more deeply"),
        ("t.json", b'{"text": {"0": "a", "1": "b"}}', "by columns: save it with to_json"),
        ("t.csv.gz", gzip.compress(b"text\na\n" * 99)[:-9], "cannot read .*t.csv.gz"),
        ("t.xlsx", b"not a workbook", "cannot read .*t.xlsx"),
        ("t.tar.gz", gzip.compress(tarfile.TarInfo("a.txt").tobuf()), "t.tar.gz is an archive"),
        ("t.pq", b"PAR1\x15\x04", "t.pq is an archive"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named_with_its_line(name, content, cause, streaming, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "ENCODING_SAMPLE", 300)
    monkeypatch.setattr(lines, "MAX_LINE", 8500)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        [record.text("text") for record in Source(str(tmp_path / name), streaming=streaming)]


def test_text_is_kept_as_written(tmp_path):
    (tmp_path / "t.tsv").write_text('text\tlabel\n"Big" one\t1.50\n007\t2.0\n')
    assert cells(tmp_path / "t.tsv") == [{"text": '"Big" one', "label": "1.50"}, {"text": "007", "label": "2.0"}]
    days = as_json([["x", "label"], *([number, f"2024-01-0{1 + number % 2}"] for number in range(9))])
    task = task_of(tmp_path / "t.jsonl", days)
    assert task.classes == ["2024-01-01", "2024-01-02"]
    expected = arrays(task)
    task.assets["target"]["classes"] = [f"{day} 00:00:00" for day in task.classes]  # as release 0.1 stored them
    assert arrays(task) == expected


def test_rows_for_a_task_of_your_own_have_types(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"n;x;code;flag\n1;1;007;True\n2;2.5;7;false\n"))
    expected = [{"n": 1, "x": 1.0, "code": "007", "flag": True}, {"n": 2, "x": 2.5, "code": "7", "flag": False}]
    assert list(load_rows(str(tmp_path / "t.csv.gz"))) == list(load_rows(str(tmp_path / "t.csv.gz"), True)) == expected
    late = [{"a": None, "b": 1, "c": 1}] * 10_000 + [{"a": "x", "b": float("inf"), "c": {"d": "e"}}]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, late)))
    assert [load_rows(str(tmp_path / "t.jsonl"))[row] for row in (0, -1)] == [late[0], late[-1]]


def test_gaps_in_json_lines_train(tmp_path):
    (folder := tmp_path / "parts").mkdir()
    (folder / "a.jsonl").write_text(as_json([["x", "y", "label"], *([n, None, n % 2] for n in range(20))]))
    (folder / "b.jsonl").write_text(
        as_json([["y", "z", "label"], *([n, float("nan") if n % 3 else n, 1] for n in range(20))])
    )
    assert [(each["name"], each["has_gaps"]) for each in task_of(folder).assets["numeric"]] == [
        (n, True) for n in "xyz"
    ]


@pytest.mark.parametrize(
    "footer",
    [
        [["Total", "", 991536.3]],
        [[330512.1, "Total", 991536.3]],
        [["Total", "", 991536.3], ["Average", "", 24788.4]],
        [["", f"{flats()[-1][1]} Total", 991536.3], ["", "Grand Total", 991536.3]],
        [["", "", round(sum(row[2] for row in flats()[1:]))]],
    ],
)
def test_rows_of_totals_are_left_out(footer, tmp_path, capsys):
    clean = arrays(task_of(tmp_path / "clean.csv", as_text(flats())))
    assert arrays(task_of(tmp_path / "t.csv", as_text([*flats(), *footer]))) == clean
    assert "t.csv, line 42: this row is left out, as it sums up others" in capsys.readouterr().out


def test_a_category_named_like_a_total_is_kept(tmp_path):
    (tmp_path / "t.csv").write_text("brand,label\nTotal,1\nShell,2\nTotal,3\n")
    assert len(cells(tmp_path / "t.csv")) == 3
    task = task_of(tmp_path / "t.csv", "grade,label\n" + "Average,1\nGood,2\n" * 9)
    (tmp_path / "new.csv").write_text("grade,floor\nGood,1\nAverage,2\n")
    task.predict(str(tmp_path / "new.csv"), tmp_path / "out.csv")
    assert [row["grade"] for row in cells(tmp_path / "out.csv", with_totals=True)] == ["Good", "Average"]


def test_the_visible_sheet_with_data_is_read_and_merged_cells_fill_their_rows(tmp_path):
    about, old = [["column", "meaning"], ["label", "the price"]], [["town", "label"], ["Hull", 0]]
    current = [["town", "label"], ["Bath", 1], ["", 2], ["", 3]]
    write_workbook(tmp_path / "t.xlsx", about, old, current, hidden=[1], merged="A2:A3")
    assert [row["town"] for row in cells(tmp_path / "t.xlsx", expected=["label"])] == ["Bath", "Bath", ""]


def test_parquet_files_may_differ_in_their_types_and_are_read_again_when_changed(tmp_path):
    pyarrow.parquet.write_table(pa.table({"x": [1], "y": [None]}), tmp_path / "a.parquet")
    for x in (1.5, 2.5):
        pyarrow.parquet.write_table(pa.table({"x": [x], "y": ["b"], "z": [3]}), tmp_path / "b.parquet")
        os.utime(tmp_path / "b.parquet", (0, 0))  # as cp -p and rsync keep it
        assert cells(tmp_path) == [{"x": 1, "y": None, "z": None}, {"x": x, "y": "b", "z": 3}]


def test_json_with_half_an_emoji_a_wrapper_or_names_in_two_cases(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"results": [{"text": "a\ud83d"}, {"text": "\U0001f600"}]}))
    assert cells(tmp_path / "t.json") == [{"text": "a?"}, {"text": "\U0001f600"}]
    mixed = task_of(tmp_path / "t.jsonl", as_json(flats()).replace('"area"', '"Area"', 9))
    assert arrays(mixed) == arrays(task_of(tmp_path / "clean.csv", as_text(flats())))


def test_programs_spell_one_category_in_several_ways(tmp_path):
    (tmp_path / "new.csv").write_text("lift,zone,label\nTRUE,1.0,false\nFALSE,2.0,true\n")
    content, settings = "lift,zone,label\n" + "True,1,False\nFalse,2,True\n" * 9, ["task.categorical=[zone]"]
    found = task_of(tmp_path / "t.csv", content, *settings, f"data.val_path={tmp_path / 'new.csv'}")
    assert arrays(found)[1] == {"categories": [[1, 2], [0, 3]], "target": [0, 1]}


@pytest.mark.parametrize(
    ("cell", "number"), [("$   77.00", 77), ("$ -", 0), ("2,10,000", 210_000), ("\\N", None), ("—", None)]
)
def test_numbers_as_accounts_and_databases_write_them(cell, number):
    assert numbers.is_missing(pa.array([cell]))[0] if number is None else numbers.parse(pa.array([cell]))[0] == [number]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"train.csv": "x,label\n" + "1,a\n2,b\n" * 3, "test.csv": "x,label\n1,a"}, "parts test and train"),
        ({"a.csv": "x,label\n1,a\n2,b", "b.csv": "x,y,label\n1,1,a\n2,2,b"}, "column y is left out: "),
        ({"town=Bath/0.csv": "x,label\n1,a\n2,b", "town=York/0.csv": "x,label\n1,a\n2,b"}, "town=Bath is no column"),
        ({"t.tsv": 'x\tlabel\n"Jaws\ta\n24"\tb\n' + "1\ta\n2\tb\n" * 3}, "line 2: a quote here joins 2 lines"),
        ({"t.csv": "x,w,label\n" + "".join(f"1,{n} kg,{n % 2}\n" for n in range(40))}, "numbers with a unit"),
        ({"t.csv": "No.,x,label\n" + "".join(f"{n},1,{n % 2}\n" for n in range(40))}, "column No. is left out"),
    ],
)
def test_what_is_lost_in_reading_gets_a_note(files, words, tmp_path, capsys):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    task_of(tmp_path)
    assert words in capsys.readouterr().out


def test_new_rows_that_are_unlike_training_get_a_note(tmp_path, capsys):
    task = task_of(tmp_path / "t.csv", "share,town,label\n" + "0.2,Bath,a\n0.4,York,b\n" * 9)
    (tmp_path / "new.csv").write_text("share,town\n0.5,Bath\n38,Hull\n")
    task.predict(str(tmp_path / "new.csv"), tmp_path / "out.csv")
    said = capsys.readouterr().out
    assert "line 3: from here on, 1 of 2 rows have a number in share far outside" in said
    assert "1 of 2 rows have a category in town that" in said


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_one_odd_cell_leaves_the_other_columns_alone(name, tmp_path):
    rows = [
        ["x", "remark", "label"],
        *([1.125 + number, "1,2" if number == 3 else "", number % 2] for number in range(10)),
    ]
    content = as_text(rows) if name == "t.csv" else as_json([*rows, [1.125, "3,4", 0], [2.125, "5,6", 1]])
    assert 1 < task_of(tmp_path / name, content).assets["numeric"][0]["mean"] < 11


def test_what_may_be_a_misread_gets_a_note(tmp_path, capsys):
    towns = ["Bath", "Bath.", "BATH", "Zu\u0308rich", "Zürich"]
    rows = [
        ["town", "copy", "cost", "label"],
        *([towns[n % 5], n % 200, f"{'$€'[n % 2]}{n}", n % 200] for n in range(3000)),
    ]
    (tmp_path / "val.csv").write_text(as_text([rows[0], *[["Paris", 1, 1, 1]] * 3]))
    task = task_of(tmp_path / "t.csv", as_text(rows), f"data.val_path={tmp_path / 'val.csv'}")
    task.dataset("val")
    said = capsys.readouterr().out
    assert task.assets["categorical"][0]["values"] == ["BATH", "Bath", "Bath.", "Zürich"]
    for words in [
        "'BATH' and 'Bath.' look",
        "task.kind=classification",
        "copy is left out: it is a copy",
        "$ and €",
        "3 of 3 rows have a cat",
    ]:
        assert words in said


@pytest.mark.slow
def test_a_common_value_that_shows_late_is_kept_and_many_classes_train(tmp_path):
    rows = [[f"k{n % 6000}" if n < 140_000 else "late", f"c{n % 6000}"] for n in range(170_000)]
    task = task_of(tmp_path / "t.csv", as_text([["kind", "label"], *rows]))
    assert "late" in task.assets["categorical"][0]["values"] and len(task.classes) == 6000


@pytest.mark.slow
def test_thirty_rows_are_learnt(run, tmp_path):
    rows = [[area, 3 * area] for area in np.linspace(300, 3000, 30)]
    (tmp_path / "t.csv").write_text(as_text([["area", "price"], *rows]))
    said = train(run, f"data.path={tmp_path / 't.csv'}", "data.target=price").ok().out
    assert summary(run)["metrics"]["val/mae"] < 400
    assert all(words in said for words in ["30 rows", "price, as regression", "numeric     area", "train 24, val 6"])


@pytest.mark.slow
def test_a_large_table_is_evaluated_on_a_sample_until_the_end(run, tmp_path):
    (tmp_path / "t.csv").write_text(as_text([["x", "label"], *([n, n % 2] for n in range(60_000))]))
    train(run, f"data.path={tmp_path / 't.csv'}", "train.steps=2", "eval.every=1", "optim.lr=0").ok()
    sampled, whole = curve(run, "val/accuracy")
    assert summary(run)["val_count"] == 12_000 and sampled != whole and round(sampled * 10_000, 2).is_integer()


@pytest.mark.slow
def test_predictions_keep_every_row_and_column_and_replace_nothing(run, tmp_path):
    (tmp_path / "t.csv").write_text(as_text(flats()), "utf-8")
    train(run, f"data.path={tmp_path / 't.csv'}", "train.steps=20").ok()
    (new := tmp_path / "new").mkdir()
    (new / "a.csv").write_text("area;town\n1.200,5;+44 20 7946 0000\n;\n")
    (new / "b.csv").write_text("town,area,floor\n007,400,3\n")
    for name, env, phone in [
        ("safe.csv", {}, "'+44 20 7946 0000"),
        ("raw.csv", {"RAW_CELLS": "1"}, "+44 20 7946 0000"),
    ]:
        script("predict.py", run, new, "--output", tmp_path / name, env=env).ok()
        header, *rows = csv.reader((tmp_path / name).open())
        assert header == ["area", "town", "floor", "prediction"] and all(float(row[3]) for row in rows)
        assert [row[:3] for row in rows] == [["1200.5", phone, ""], ["", "", ""], ["400", "007", "3"]]
    script("predict.py", run, new, "--output", "/proc/out.csv").refused("cannot write /proc/out.csv")
    script(
        "predict.py", run, new, "--output", tmp_path / "late.csv", "task._target_=tests.support.tables.Slow"
    ).refused("late.csv")
    assert (tmp_path / "late.csv").read_text() == "mine"


@pytest.mark.slow
def test_rows_that_are_in_two_splits_are_counted(run, tmp_path):
    (table := tmp_path / "t.csv").write_text(as_text(flats(50)), "utf-8")
    settings = [f"data.path={table}", "train.steps=3"]
    assert (
        "50 of the 50 val examples are also" in train(tmp_path / "same", *settings, f"data.val_path={table}").ok().err
    )


def test_a_change_beside_the_known_files_is_noticed(run, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "meta.json").write_text("{}")
    np.save(data / "x.npy", [1])
    train(run, TOY, f"data.path={data}", "run.time_limit=0.001").ok()
    np.save(data / "x.npy", [2])
    train(run, TOY, f"data.path={data}").refused("data.path: the content")


def test_links_in_a_folder_are_followed_unless_they_lead_back_up(tmp_path):
    for name in ("data/a/1.csv", "data/.hidden/2.csv", "elsewhere/3.csv"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/home").symlink_to(tmp_path)
    assert find_files(str(tmp_path / "data")) == [tmp_path / "data/a/1.csv", tmp_path / "data/more/3.csv"]


def test_a_cache_that_cannot_be_written_is_named(run, tmp_path):
    (tmp_path / "file").touch()
    train(run, env={"HF_DATASETS_CACHE": str(tmp_path / "file")}).refused("data cache", tmp_path / "file")


def test_a_stream_with_too_little_for_an_example_ends(tmp_path):
    (tmp_path / "t.txt").write_text("a\nb\n")
    with pytest.raises(UserError, match="no shard has an example"):
        first(4, Stream(load_config(overrides=[f"data.path={tmp_path / 't.txt'}"]), lambda rows: []), 4)


def test_debts_are_negative_and_grades_are_text():
    point, comma = numbers.parse(pa.array(["(1,234.50)", "12.50-", "(3,5)", "2-", "(1)", "1.5-2.5"]))
    assert (point[0], point[1], comma[2]) == (-1234.5, -12.5, -3.5)
    assert np.isnan(point[3:]).all() and np.isnan(comma[3:]).all()


@pytest.mark.parametrize("place", ["first", "above a source"])
def test_a_total_that_is_not_last_is_left_out(place, tmp_path, capsys):
    rows, total = [f"north,{n},{2 * n}" for n in range(30)], "Total,435,870"
    text = ["region,x,label", *([total, *rows] if place == "first" else [*rows, total, "Source: ONS,,"])]
    (tmp_path / "t.csv").write_text("\n".join(text))
    assert sum(len(split["target"]) for split in arrays(task_of(tmp_path / "t.csv"))) == 30
    assert f"line {text.index(total) + 1}: this row is left out" in capsys.readouterr().out


@pytest.mark.parametrize("pattern", ["", "*/*.csv"])
def test_a_folder_that_is_also_linked_to_is_read_once(pattern, tmp_path):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1" / "rows.csv").write_text("x,label\n1,2\n")
    os.symlink("v1", tmp_path / "latest")
    assert [record.file for record in Source(str(tmp_path / pattern))] == [str(tmp_path / "v1" / "rows.csv")]


@pytest.mark.parametrize(
    ("labels", "kind"), [("3.1 3.10 3.9", "auto"), ("3.1 3.10 3.9", "classification"), ("1.50 2.25", "classification")]
)
def test_labels_that_look_like_numbers_stay_as_written(labels, kind, tmp_path):
    rows = [f"{n},{label}" for n, label in enumerate(labels.split() * 20)]
    assert task_of(tmp_path / "t.csv", "\n".join(["x,label", *rows]), f"task.kind={kind}").classes == labels.split()


def test_a_spreadsheets_error_is_a_gap_and_a_line_of_spaces_is_no_row(tmp_path):
    rows = "".join(f"{n + 0.5},{n % 2}\n" for n in range(40))
    gap, error = (
        arrays(task_of(tmp_path / f"{len(cell)}.csv", f"x,label\n{cell},1\n{rows}")) for cell in ("", "#DIV/0!")
    )
    assert gap == error
    (tmp_path / "pairs.csv").write_text("prompt,response\na,b\n   \nc, \n")
    assert [record.cells["response"] for record in Source(str(tmp_path / "pairs.csv"), ["prompt"])] == ["b", " "]


def test_json_on_one_line_that_is_too_long_is_told_how_to_be_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(line_reader, "MAX_LINE", 20)
    (tmp_path / "all.json").write_text('[{"text": "a"}, {"text": "b"}]')
    with pytest.raises(UserError, match="Save it as JSON Lines"):
        list(Source(str(tmp_path / "all.json")))
