"""A cell or a label means the same in every kind of file."""

import random

import pytest

from tests.support.launches import train_here
from tests.support.tables import arrays, as_text, task_of

from accelerate_template import UserError


def rows_with(labels):
    return [["x", "label"], *([n * n % 101 + n / 1000, labels[n % len(labels)]] for n in range(120))]


def test_a_percentage_is_the_share_that_a_workbook_holds(tmp_path):
    written = [["share", "label"], *([f"{n * 0.7:.1f}%", f"{n % 70}%"] for n in range(120))]
    stored = [["share", "label"], *([round(n * 0.007, 3), n % 70 / 100] for n in range(120))]
    ours, theirs = task_of(tmp_path / "a.csv", as_text(written)), task_of(tmp_path / "b.csv", as_text(stored))
    assert ours.assets["numeric"] == theirs.assets["numeric"] and arrays(ours) == arrays(theirs)


@pytest.mark.parametrize(
    ("labels", "settings", "classes", "rows"),
    [
        ("yes no NA", [], "no yes", 80),
        ("EU NA SA", [], "EU NA SA", 120),
        ("yes yes Yes no no NO", [], "no yes", 120),
        ("a A b", [], "A a b", 120),
        ("yes Yes no", ["task.kind=classification"], "Yes no yes", 120),
        ("none some #N/A", [], "none some", 80),
    ],
)
def test_labels(labels, settings, classes, rows, tmp_path):
    task = task_of(tmp_path / "t.csv", as_text(rows_with(labels.split())), *settings)
    targets = [target for split in arrays(task) for target in split["target"]]
    assert task.classes == classes.split() and len(targets) == rows and min(targets) == 0


@pytest.mark.parametrize("spell", [str, str.upper])
def test_a_copy_of_the_target_is_left_out(spell, tmp_path, capsys):
    header, *rows = rows_with(["yes", "no"])
    task = task_of(tmp_path / "t.csv", as_text([[*header, "again"], *([*row, spell(row[1])] for row in rows)]))
    assert not task.assets["categorical"] and "column again is left out: it is a copy" in capsys.readouterr().out


@pytest.mark.parametrize("place", ["top", "middle", "sections", "category"])
def test_a_row_named_total_is_left_out_if_its_numbers_are_the_sums(place, tmp_path):
    generator = random.Random(0)
    rows = [[generator.choice("ab"), generator.randint(1, 99), generator.randint(1, 999)] for _ in range(60)]

    def total(part):
        return [["Total", sum(row[1] for row in part), sum(row[2] for row in part)]]

    written = {
        "top": total(rows) + rows,
        "middle": rows[:30] + total(rows[:30]) + rows[30:],
        "sections": rows[:20] + total(rows[:20]) + rows[20:40] + total(rows[20:40]) + rows[40:] + total(rows[40:]),
        "category": rows[:30] + [["Total", 5, 7]] + rows[30:],
    }[place]
    found, clean = (
        arrays(task_of(tmp_path / f"{name}.csv", as_text([["kind", "x", "label"], *body])))
        for name, body in [("t", written), ("clean", rows)]
    )
    assert sum(len(split["target"]) for split in found) == 61 if place == "category" else found == clean


def test_a_class_that_the_first_weights_lack_is_refused(run, tmp_path):
    (tmp_path / "t.csv").write_text(as_text(rows_with("ab")))
    train_here(run, f"data.path={tmp_path / 't.csv'}", "train.steps=1")
    (tmp_path / "t.csv").write_text(as_text(rows_with("abc")))
    with pytest.raises(UserError, match="have a class that the trained weights lack"):
        train_here(tmp_path / "child", f"data.path={tmp_path / 't.csv'}", f"train.init_from={run}")
