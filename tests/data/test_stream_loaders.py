import random
import time
from collections import Counter

import pytest

from tests.launching import assert_close, curve, outcome, rows, start, summary, train
from tests.support import streams
from tests.support.launches import FSDP, many, train_here
from tests.support.streams import reads, trained_on, words, write_shards

from accelerate_template import UserError, evaluate_run, load_task

STOP = "run.time_limit=1e-9"


def here(task, run, *more):
    return train_here(run, *words(task, run, *more))


def ids_scored(run):
    return list(map(int, next(run.glob("media/val/ids/*")).read_text().split()))


@pytest.fixture
def data(tmp_path):
    train, val = write_shards(tmp_path / "train", [20] * 32), write_shards(tmp_path / "val", [9, 0, 30])
    return [f"data.path={train}", f"data.val_path={val}", "data.shuffle_buffer=64", "train.steps=40"]


@pytest.mark.slow
def test_processes_and_workers_share_the_reading_and_train_and_score_the_same(data, tmp_path):
    here(streams.Sharded, one := tmp_path / "one", *data)
    assert len({id for batch in trained_on(one) for id in batch}) == 640
    assert ids_scored(one) == [*range(9), *range(20_000, 20_030)]
    here(streams.Sharded, tmp_path / "1-2", *data, "data.workers=2")
    for processes, layouts in [
        (2, ["data.workers=0", "data.workers=2", FSDP]),
        (3, ["data.workers=0", "data.workers=1"]),
    ]:
        many(
            processes, *(words(streams.Sharded, tmp_path / f"{processes}-{each[-1]}", *data, each) for each in layouts)
        ).ok()
    for run in tmp_path.glob("?-?"):
        assert trained_on(run) == trained_on(one) and ids_scored(run) == ids_scored(one), run
        assert_close(run, one, 1e-6)
    assert len(reads(tmp_path / "2-0")) == 640 and len(reads(tmp_path / "2-2")) <= 1.25 * 640 + 39
    assert evaluate_run(one)["val/loss"] == summary(one)["metrics"]["val/loss"] and curve(one, "examples")[-1] == 640


def test_a_resume_is_exact_and_reads_only_the_start_of_a_shard_for_each_lane(data, run, tmp_path):
    settings = [*data, "train.steps=140", "data.lanes=4", "checkpoint.keep_every=133"]
    here(streams.Sharded, run, *settings)
    here(streams.Sharded, branch := tmp_path / "branch", *settings, f"run.branch_from={run}/checkpoints/step-133")
    assert outcome(branch)[0] == outcome(run)[0] and len(reads(branch)) <= 7 * 16 + 2 * 4 * 20
    with pytest.raises(UserError, match="data.lanes is fixed"):
        here(streams.Sharded, run, *settings, "data.lanes=8", "train.steps=150", "run.allow_changes=true")


@pytest.mark.parametrize(
    ("fault", "told"), [("missing", "is missing"), ("cut", "has changed"), ("other", "has changed")]
)
def test_a_shard_that_differs_is_named_and_the_run_goes_on_once_it_is_back(fault, told, data, run, tmp_path):
    here(streams.Sharded, tmp_path / "unbroken", *data)
    here(streams.Sharded, run, *data, STOP)
    text = (shard := tmp_path / "train" / "007.txt").read_text()
    shard.unlink() if fault == "missing" else shard.write_text(text[:90] if fault == "cut" else text.replace("7", "8"))
    with pytest.raises(UserError, match=f"007.txt {told}"):
        here(streams.Sharded, run, *data)
    shard.write_text(text)
    here(streams.Sharded, run, *data)
    assert outcome(run) == outcome(tmp_path / "unbroken")


def test_a_shard_that_cannot_be_read_is_named_and_the_work_is_saved(data, run, tmp_path):
    (tmp_path / "train" / "007.txt").write_text("00000001\n" * 19 + "nonsense\n")
    with pytest.raises(ValueError, match="nonsense") as fault:
        here(streams.Sharded, run, *data, "data.max_bad_examples=9", "data.shuffle_buffer=8")
    assert "007.txt" in fault.value.__notes__[0] and "is saved" in fault.value.__notes__[1]


def test_streamed_files_are_not_read_for_their_checksum(data, run, monkeypatch):
    monkeypatch.setattr("accelerate_template.data.paths.sha256_of", None)
    for _ in range(2):
        assert here(streams.Sharded, run, *data, STOP)["status"] == "stopped"


@pytest.mark.slow
def test_a_mixture_that_is_killed_and_moved_trains_on_the_examples_of_an_unbroken_run(data, run, tmp_path):
    settings, generator = [*data, "train.steps=60", "checkpoint.every=3", "eval.splits=[]"], random.Random(0)
    here(streams.Mixed, one := tmp_path / "one", *settings)
    settings += ["task.seconds=0.01"]
    for processes, step, workers in [(2, 8, 1), (3, 20, 0), (1, 33, 2)]:
        job = start(run, *words(streams.Mixed, run, *settings, f"data.workers={workers}"), processes=processes).reach(
            run, step
        )
        time.sleep(generator.random() / 20)
        job.kill()
    train(run, *words(streams.Mixed, run, *settings), processes=2).ok()
    assert trained_on(run) == trained_on(one)
    assert_close(run, one, 1e-6)
    books = sum(id >= 5_000_000 for batch in trained_on(run) for id in batch)
    assert books == rows(run)[-1]["data/books/examples"] == pytest.approx(160 * 0.3 + 800 * 0.35 / 0.45, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "bad"), [(streams.Sharded, [3, 70_005]), (streams.Indexed, [5_000_000, 5_000_009])])
def test_bad_examples_are_named_once_and_left_out_up_to_the_limit(task, bad, data, run, tmp_path, capsys):
    settings = [*data, f"task.bad={bad}", "train.steps=80", "train.micro_batch_size=1", "eval.splits=[]"]
    here(task, tmp_path / "clean", *settings, "task.bad=[]")
    with pytest.raises(ValueError, match="corrupt"):
        here(task, run, *settings, "checkpoint.every=1")
    with pytest.raises(UserError, match="one more than data.max_bad_examples=1"):
        here(task, run, *settings, "data.max_bad_examples=1", "checkpoint.every=1")
    here(task, run, *settings, "data.max_bad_examples=2")
    assert capsys.readouterr().err.count("is left out: ValueError: it is corrupt") == 2
    assert trained_on(run) == [[id for id in batch if id not in bad] for batch in trained_on(tmp_path / "clean")]
    assert curve(run, "examples")[-1] == sum(map(len, trained_on(run))) < 80 * 16
    two = [
        words(task, tmp_path / name, *settings, "data.max_bad_examples=2", more)
        for name, more in [("a", "data.workers=1"), ("b", FSDP)]
    ]
    assert many(2, *two).ok().err.count("is left out") == 4
    assert_close(tmp_path / "a", run, 1e-6), assert_close(tmp_path / "b", run, 1e-6)


@pytest.mark.slow
def test_micro_batches_by_length_train_and_score_the_same(run, tmp_path):
    here(streams.Ragged, whole := tmp_path / "whole")
    for tokens, limit in [(20, STOP), (60, "seed=0")]:
        here(streams.Ragged, run, f"train.micro_batch_tokens={tokens}", limit)
    layouts = {"overlap": "distributed.overlap=true", "fsdp": FSDP, "workers": "data.workers=1"}
    many(
        2, *(words(streams.Ragged, tmp_path / name, "train.micro_batch_tokens=30", layouts[name]) for name in layouts)
    ).ok()
    for other in (run, *(tmp_path / name for name in layouts)):
        assert_close(other, whole, 1e-6)
        assert ids_scored(other) == ids_scored(whole) == sorted(ids_scored(whole))
    assert curve(run, "items") == curve(run, "examples") == list(range(16, 257, 16))


def test_a_micro_batch_that_only_keeps_a_rank_in_step_leaves_no_trace(run):
    train(run, *words(streams.RaggedWithStatistics, run, "train.micro_batch_tokens=30"), processes=2).ok()
    assert load_task(run).seen == 16 * 8


def test_a_batch_sampler_and_a_missing_length_are_refused(run, monkeypatch):
    with pytest.raises(UserError, match="needs Indexed.example_length"):
        here(streams.Indexed, run, "train.micro_batch_tokens=9")
    monkeypatch.setattr(streams.Indexed, "epoch_order", lambda task, epoch: [[0, 1], [2]], raising=False)
    with pytest.raises(UserError, match="batch sampler.*train.micro_batch_tokens"):
        here(streams.Indexed, run)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sampler", "counting"])
def test_another_librarys_loader_goes_through_its_epochs_and_resumes_exactly(kind, run, tmp_path):
    settings = [f"task.kind={kind}", "checkpoint.keep_every=9"]
    origin = f"run.branch_from={run}/checkpoints/step-9"
    runs = [words(streams.Loaded, run, *settings), words(streams.Loaded, tmp_path / "again", *settings, origin)]
    result = many(2, *runs, words(streams.Loaded, tmp_path / "fsdp", *settings, FSDP)).ok()
    assert outcome(tmp_path / "again") == outcome(run) and ("read again" in result.out) == (kind == "counting")
    assert_close(tmp_path / "fsdp", run, 1e-6)
    assert set(Counter(id for batch in trained_on(run)[:7] for id in batch).values()) == {2}
    assert sorted(ids_scored(run)) == list(range(5_000_100, 5_000_140))
    with pytest.raises(UserError, match="split among 2 processes"):
        here(streams.Loaded, tmp_path / "one", *settings, origin)
    assert here(streams.Loaded, tmp_path / "one", *settings, origin, "run.allow_changes=true")["status"] == "finished"


def test_a_loader_that_is_not_split_is_refused(run):
    train(run, *words(streams.Loaded, run, "task.kind=unsplit"), processes=2).refused("the same batches")
