"""What is held out was never trained on. Labels that are coin flips have an honest accuracy of a half."""

import json
import random
import shutil

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.launches import train_here
from tests.support.releases import copy_of
from tests.support.streams import first
from tests.support.tables import as_text, task_of

from accelerate_template import UserError, evaluate_run, find_files, load_config, load_task, split_mask, split_source
from accelerate_template.readers.sources import load_split
from accelerate_template.readers.stream import Stream

QUICK = ["train.steps=300", "optim.weight_decay=0", "optim.lr=1e-2", "eval.every=999", "ema.decay=null"]


def flips(count, seed=0):
    generator = random.Random(seed)
    return [[*(round(generator.gauss(0, 1), 4) for _ in range(12)), generator.choice("ab")] for _ in range(count)]


def table(path, rows, with_ids=False):
    header = [*(f"x{number}" for number in range(12)), "label"]
    rows = [["id", *header], *([n, *row] for n, row in enumerate(rows))] if with_ids else [header, *rows]
    path.parent.mkdir(exist_ok=True)
    path.write_text(as_text(rows))
    return path


def config_of(*settings):
    config = load_config(overrides=settings)
    return config.with_hold_out(config.hold_out)


def is_chance(accuracy, rows):
    return abs(accuracy - 0.5) < 3 * 0.5 / rows**0.5


@given(st.integers(100, 400), st.integers(0, 99), st.floats(0.02, 0.9), st.randoms(), st.sampled_from([np.array, list]))
def test_no_input_is_on_both_sides_or_changes_sides(count, seed, fraction, generator, form):
    config, rows = config_of(f"seed={seed}", f"data.val_fraction={fraction}"), [(n / 7, n % 3) for n in range(count)]
    is_held = dict(zip(rows, split_mask(config, "val", form(rows)), strict=True))
    assert sum(is_held.values()) == round(count * fraction)
    for turn in range(3):
        rows = generator.choices(rows, k=count) + [(-n - turn * 50, 1) for n in range(1, 50)]
        rows.sort(reverse=turn == 1)
        val, train = (split_mask(config, split, form(rows)) for split in ("val", "train"))
        assert (val != train).all()
        assert all(is_held.setdefault(row, held) == held for row, held in zip(rows, val, strict=True))


def test_few_different_inputs_are_split_by_row_and_a_count_by_number():
    rows = [[n % 4] for n in range(400)]
    held = split_mask(config_of(), "val", rows)
    assert held.sum() == 80 and {rows[n][0] for n in np.flatnonzero(held)} == {0, 1, 2, 3}
    config = config_of()
    assert (split_mask(config, "val", 500) == split_mask(config, "val", 700)[:500]).all()
    assert [split_mask(config_of(f"data.val_fraction={share}"), "val", 2).sum() for share in (0.01, 0.99)] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["table", "with ids", "blank"])
def test_repeated_rows_do_not_flatter(form, run, tmp_path):
    settings = [f"data.path={table(tmp_path / 't.csv', flips(300) * 6, form == 'with ids')}"]
    if form == "blank":
        rows = np.random.default_rng(0).integers(0, [16] * 64 + [2], (300, 65)).repeat(6, 0)
        np.savetxt(tmp_path / "t.csv", rows, "%d", ",", header="pixels")
        settings.append("task._target_=template.tasks.digits.Digits")
    found = train_here(run, *settings, *QUICK)
    assert found["metrics"]["train/accuracy"] > 0.95 and is_chance(found["metrics"]["val/accuracy"], 60)
    assert found["val_count"] == 360


@pytest.mark.slow
def test_repeated_pictures_do_not_flatter(run, tmp_path):
    generator = np.random.default_rng(0)
    for number in range(150):
        picture, label = Image.fromarray(generator.integers(0, 256, (8, 8), np.uint8)), generator.choice(["a", "b"])
        (tmp_path / "p" / label).mkdir(parents=True, exist_ok=True)
        for copy in range(4):
            picture.save(tmp_path / "p" / label / f"{number}-{copy}.png")
    settings = [f"data.path={tmp_path / 'p'}", "task.shift=0", "model.widths=[16]", *QUICK, "train.steps=200"]
    found = train_here(run, *settings, files=["configs/image.yaml"])["metrics"]
    assert found["train/accuracy"] > 0.95 and is_chance(found["val/accuracy"], 30)


@pytest.mark.slow
def test_the_hold_out_stays_when_rows_come_and_move_and_under_init_from_and_branches(run, tmp_path):
    data = f"data.path={table(tmp_path / 't.csv', rows := flips(400))}"
    assert train_here(run, data, *QUICK)["metrics"]["train/accuracy"] > 0.95
    table(tmp_path / "t.csv", sorted(rows + flips(20, seed=1)))
    assert is_chance(evaluate_run(run)["val/accuracy"], 80)
    origins = [f"train.init_from={run}"], [f"run.branch_from={run}/checkpoints/step-300", "train.steps=301"]
    for name, origin in enumerate(origins):
        child = [data, *QUICK, "seed=1", "optim.lr=0", "data.val_fraction=0.5", "train.steps=1", *origin]
        assert is_chance(train_here(tmp_path / str(name), *child)["metrics"]["val/accuracy"], 80)


@pytest.mark.slow
def test_a_parent_that_trained_on_all_rows_leaves_none_to_hold_out(run, tmp_path):
    data, val = table(tmp_path / "t.csv", rows := flips(120)), table(tmp_path / "v.csv", flips(20, seed=1))
    train_here(run, f"data.path={data}", f"data.val_path={val}", "train.steps=1")
    for path in (data, table(tmp_path / "more.csv", rows + flips(20, seed=2))):
        with pytest.raises(UserError, match="none can be held out: give data.val_path"):
            train_here(tmp_path / "child", f"data.path={path}", f"train.init_from={run}", "train.steps=1")
    other = table(tmp_path / "other.csv", flips(120, seed=3))
    assert (
        train_here(tmp_path / "child", f"data.path={other}", f"train.init_from={run}", "train.steps=1")["val_count"]
        == 24
    )


@pytest.mark.slow
def test_a_child_of_format_3_holds_out_what_its_parent_did_or_nothing(run, tmp_path):
    copy_of(3, "table-finished", run)
    data = shutil.copy("tests/releases/v0_3/data/table.csv", tmp_path)
    child = [f"data.path={data}", "data.target=sold", "model.width=4", f"train.init_from={run}", "seed=1", "optim.lr=0"]
    found = train_here(tmp_path / "same", *child, "train.steps=1")["metrics"]["val/loss"]
    assert found == pytest.approx(json.loads((run / "summary.json").read_text())["metrics"]["val/loss"])
    with open(data, "a") as file:
        file.write("7,5%,a,no\n")
    with pytest.raises(UserError, match="none can be held out"):
        train_here(tmp_path / "longer", *child, "train.steps=1")
    (run / "config.yaml").write_text(
        (run / "config.yaml").read_text().replace("tests/releases/v0_3/data", str(tmp_path))
    )
    with pytest.raises(UserError, match="may hold what was trained on"):
        evaluate_run(run)


@pytest.mark.parametrize(("names", "path"), [(["train", "test"], ""), (["a", "b"], ""), (["a", "b"], "*.csv")])
def test_a_folder_leaves_out_the_file_that_is_for_testing(names, path, tmp_path):
    _, test = (table(tmp_path / f"{name}.csv", flips(50 + 10 * seed, seed)) for seed, name in enumerate(names))
    task = task_of(tmp_path / path, None, f"data.test_path={test}")
    assert [len(task.dataset(split)) for split in ("train", "val", "test")] == [40, 10, 60]


def test_one_file_for_both_is_trained_on_with_a_note(tmp_path, capsys):
    task = task_of(path := table(tmp_path / "t.csv", flips(50)), None, f"data.val_path={path}")
    assert len(task.dataset("train")) == len(task.dataset("val")) == 50
    assert "is given for training and for evaluation" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("train.csv validation.csv test.csv", {"train": "train.csv", "val": "validation.csv", "test": "test.csv"}),
        ("train.csv test.csv sample.csv", {"train": "train.csv", "val": "train.csv", "test": "test.csv"}),
        ("d/train-0.jsonl d/train-1.jsonl d/val-0.jsonl", {"train": "d/train-0.jsonl d/train-1.jsonl"}),
        (
            "train/a/1.png train/train/1.png val/a/2.png",
            {"train": "train/a/1.png train/train/1.png", "val": "val/a/2.png"},
        ),
        ("a/train/1.png a/test/1.png b/train/1.png", {"train": "a/train/1.png b/train/1.png", "test": "a/test/1.png"}),
        ("bus/1.png car/1.png train/1.png", {"train": "bus/1.png car/1.png train/1.png"}),
        ("bus/1.png test/1.png train/1.png", {"train": "bus/1.png test/1.png train/1.png"}),
    ],
)
def test_parts_are_used_as_they_are_named(files, expected, tmp_path):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for split, names in expected.items():
        found = find_files(split_source(config_of(f"data.path={tmp_path}"), split))
        assert found == [tmp_path / name for name in names.split()]


def test_a_saved_dataset_gives_each_key_its_own_split(tmp_path):
    sizes = {"train": 30, "validation": 7, "test": 9}
    parts = {
        name: datasets.Dataset.from_dict({"x": range(size), "label": [name] * size}) for name, size in sizes.items()
    }
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    for keys in (["path"], ["path", "val_path", "test_path"]):
        config = config_of(*(f"data.{key}={tmp_path}" for key in keys))
        found = [list(load_split(config, split)["label"]) for split in ("train", "val", "test")]
        assert found == [[name] * size for name, size in sizes.items()]


def test_a_tasks_own_rows_are_held_out_by_all_but_the_target(tmp_path):
    (tmp_path / "t.csv").write_text(as_text([["x", "label"], *([n % 150, n] for n in range(600))]))
    config = config_of(f"data.path={tmp_path / 't.csv'}")
    train, val = (set(load_split(config, split)["x"]) for split in ("train", "val"))
    assert (len(train), len(val)) == (120, 30)


def test_a_sorted_stream_trains_on_every_kind_and_on_nothing_that_is_held_out(tmp_path):
    rows = [{"x": n, "kind": n // 50} for n in range(500)]
    (tmp_path / "s.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows * 2))
    stream = Stream(config_of(f"data.path={tmp_path / 's.jsonl'}", "data.shuffle_buffer=300"))
    trained, held = first(880, stream, 8), {row["x"] for row in stream.validation_rows()}
    assert len(held) == 60 and max(held) < 300 and {row["kind"] for row in trained} == set(range(10))
    assert sorted(row["x"] for row in trained) == sorted([*set(range(500)) - held] * 2)


def test_a_run_remembers_that_a_test_file_was_trained_on(run, tmp_path):
    for seed, name in enumerate("ab"):
        table(tmp_path / "d" / f"{name}.csv", flips(50, seed))
    settings = [f"data.path={tmp_path / 'd'}", "train.steps=2"]
    train_here(run, *settings, "run.time_limit=0.0001")
    with pytest.raises(UserError, match="data.test_path: it now takes other files"):
        train_here(run, *settings, f"data.test_path={tmp_path / 'd/b.csv'}")
    assert len(load_task(run).dataset("train")) == 80
