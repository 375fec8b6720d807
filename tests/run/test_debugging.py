import json

import pytest

from tests.launching import TOY, rows, start, train
from tests.support import algorithms, idioms, poisoned
from tests.support.launches import FSDP, here

from accelerate_template import RunError, UserError


@pytest.mark.parametrize(
    ("setting", "finding"),
    [
        ("optim.lr=1e-9", "did not halve"),
        ("task.flaw=unused", "never got a gradient: spare.bias, spare.weight"),
        ("task.nan_from=0", "is not finite"),
    ],
)
def test_the_overfit_check_says_what_it_finds(setting, finding, run):
    train(run, TOY, "train.overfit=true", setting).refused(finding, status=1)


def test_the_overfit_check_passes_a_sound_task_and_writes_nothing(run):
    assert "learns one batch" in train(run, "train.overfit=true").ok().out and not run.exists()


@pytest.mark.parametrize("idiom", [idioms.Popping, idioms.Penalty])
def test_the_overfit_check_gives_each_step_a_fresh_batch(idiom, run):
    assert here(run, idiom, "train.overfit=true", "train.batch_size=3")["status"] == "passed" and not run.exists()


def contents(run):
    return {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


def replay(run, step, *settings, **options):
    before = contents(run)
    said = train(run, *settings, f"run.replay={step}", **options).ok().out
    assert contents(run) == before
    return said, json.loads(said.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "more"), [(1, []), (2, ["task.dropout=0.3"]), (2, [FSDP])])
def test_the_log_names_a_poisoned_step_and_its_replay_the_example(processes, more, run):
    settings = [*poisoned.SETTINGS, *more]
    train(run, *settings, processes=processes).ok()
    spike = max((row for row in rows(run) if "grad_norm_max" in row), key=lambda row: row["grad_norm_max"])
    said, report = replay(run, step := spike["grad_norm_max_step"], *settings, processes=processes)
    assert step % 10 and report["grad_norm"] == spike["grad_norm_max"] > 5 * spike["grad_norm"]
    assert report["examples"][0]["index"] == poisoned.POISONED and len(report["examples"]) == 50
    assert report["examples"][0]["loss"] == pytest.approx(300**2, rel=0.02)
    assert sum(norms["grad_norm"] ** 2 for norms in report["modules"].values()) == pytest.approx(
        report["grad_norm"] ** 2, rel=1e-5
    )
    assert "agrees with the log" in said and "y=300" in said and str(poisoned.POISONED) in said.partition("\n\n")[0]
    if processes == 2:  # on other processes
        assert replay(run, step, *settings)[1]["examples"][0]["index"] == poisoned.POISONED


@pytest.mark.slow
def test_a_run_that_diverged_prints_the_replay_that_finds_the_cause(run):
    settings = [*poisoned.SETTINGS, "task.poison=1e39", "train.max_bad_steps=1"]  # inf in fp32
    told = train(run, *settings).refused("not finite", "to replay:", status=1).err
    said, report = replay(run, told.split("run.replay=")[1].strip(), *settings)
    assert "not finite is the batch itself" in said and report["examples"][0]["index"] == poisoned.POISONED


@pytest.mark.slow
def test_a_replay_has_phases_works_beside_a_live_run_and_notices_other_code(run, tmp_path):
    here(run, algorithms.GAN)
    found = here(run, algorithms.GAN, "run.replay=5")
    assert [found[key] for key in ("train/forger/loss", "grad_norm/judge")] == [
        rows(run)[4][key] for key in ("train/forger/loss", "grad_norm/judge")
    ]
    live = start(
        tmp_path / "live", TOY, "train.steps=99999", "checkpoint.every=99999", "checkpoint.best_metric=null"
    ).reach(tmp_path / "live", 4)
    assert "agrees with the log" in train(tmp_path / "live", TOY, "train.steps=99999", "run.replay=3").ok().out
    assert live.statuses() == [None]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match="differs from the log"):
        patch.setattr(algorithms.F, "softplus", lambda x: x.exp())
        here(run, algorithms.GAN, "run.replay=5")
    with pytest.raises(UserError, match="the run ends at step 16"):
        here(run, algorithms.GAN, "run.replay=17")
