import shutil

import pytest
import yaml

from tests.launching import ROOT, TOY, Job, assert_close, script, summary, train, wait_until

from accelerate_template import load_config
from accelerate_template.tools.sweep import plan_sweep, split_values


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3,3e-3", ["1e-3", "3e-3"]),
        ("[0.9,0.95],[0.8,0.9]", ["[0.9,0.95]", "[0.8,0.9]"]),
        ("'a,b',\"c, d\"", ["'a,b'", '"c, d"']),
        (r"it's,a\,b c,won't", ["it's", "a,b c", "won't"]),
    ],
)
def test_values_split_only_at_their_own_commas(text, values):
    assert split_values(text) == values


def test_awkward_values_arrive_whole_in_folders_of_their_own(tmp_path):
    jobs = plan_sweep([], [f"run.dir={tmp_path}", "wandb.project='a, b',a/b,../x,say \"hi\""])
    assert [job.config.wandb.project for job in jobs] == ["a, b", "a/b", "../x", 'say "hi"']
    assert len({job.folder for job in jobs}) == 4 and {job.folder.parent for job in jobs} == {tmp_path}


@pytest.mark.parametrize(
    ("grid", "words"),
    [
        (["optim.lr=1e-3,fast"], "optim.lr"),
        (["data.target=label,nothing"], "nothing"),
        ([f"{key}={','.join(map(str, range(1, 99)))}" for key in ("seed", "train.steps")], "9,604 runs"),
    ],
)
def test_a_bad_grid_starts_nothing(grid, words, run):
    script("sweep.py", f"run.dir={run}", *grid).refused(words)
    assert not run.exists()


@pytest.mark.slow
def test_one_failure_does_not_stop_the_others(run):
    script("sweep.py", TOY, f"run.dir={run}", "task.nan_from=0,2").refused("1 of these 2", status=1)
    assert [summary(run / f"task.nan_from={value}")["status"] for value in (0, 2)] == ["failed", "finished"]


@pytest.mark.slow
def test_a_killed_sweep_continues_and_repeats_nothing(run):
    sweep = ["sweep.py", TOY, f"run.dir={run}", "optim.lr=1e-3,1e-2", "seed=0,1", "--jobs=2"]
    job = Job(*sweep)
    wait_until(lambda: job.logs[0].read_text().count("finished") >= 2, 200, job)
    job.kill()
    done = [file for file in run.glob("*/summary.json") if summary(file.parent)["status"] == "finished"]
    times = [file.stat().st_mtime_ns for file in done]
    assert f"{4 - len(done)} of them left" in script(*sweep).ok().out and 2 <= len(done) < 4
    assert [summary(file.parent)["status"] for file in run.glob("*/summary.json")] == ["finished"] * 4
    assert [file.stat().st_mtime_ns for file in done] == times


def test_wandbs_sweep_config_names_real_keys():
    sweep = yaml.safe_load((ROOT / "sweeps" / "wandb.yaml").read_text())
    chosen = [f"{key}={each.get('min') or each['values'][-1]}" for key, each in sweep["parameters"].items()]
    assert load_config(overrides=chosen) != load_config() and sweep["command"][-1] == "${args_no_hyphens}"


@pytest.mark.slow
def test_a_sweep_knows_its_finished_runs_whatever_the_keys(run):
    def finished(*grid):
        return [job.is_finished for job in plan_sweep(["tests/toy.yaml"], [f"run.dir={run}", *grid])]

    for job in plan_sweep(["tests/toy.yaml"], [f"run.dir={run}", "optim.lr=1e-3,1e-2", "seed=0"]):
        script("train.py", *job.arguments).ok()
    assert finished("seed=0,1", "optim.lr=0.01,0.001") == [True, True, False, False]
    assert finished("optim.lr=1e-3,1e-2", "seed=1") == [False, False]
    assert finished("eval.every=10,5", "optim.lr=1e-3") == [True, False]


def test_a_sweep_knows_a_folder_of_the_release(run):
    shutil.copytree(ROOT / "tests/releases/v0_1/runs/one-finished", folder := run / "optim.lr=0.01")
    jobs = plan_sweep([str(folder / "config.yaml")], [f"run.dir={run}", "seed=0,1"])
    assert [(job.folder.name, job.is_finished) for job in jobs] == [(folder.name, True), ("seed=1", False)]


def test_long_values_get_names_that_fit(run):
    values = f"{'あ' * 37},{'い' * 37}"
    jobs = plan_sweep([], [f"run.dir={run}", *(f"{key}={values}" for key in ("wandb.project", "wandb.entity"))])
    assert len({job.folder for job in jobs}) == 4 and max(len(job.folder.name.encode()) for job in jobs) < 250


def test_a_folder_that_takes_no_run_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file" / "runs", tmp_path / ("long" * 99)):
        script("sweep.py", TOY, f"run.dir={folder}", "seed=0,1").refused("run.dir")


@pytest.mark.slow
def test_a_sweep_gives_each_run_several_processes(run, tmp_path):
    script("sweep.py", TOY, "--processes=2", f"run.dir={run}", "seed=0").ok()
    train(tmp_path / "one", TOY).ok()
    assert summary(run / "run")["world_size"] == 2
    assert_close(run / "run", tmp_path / "one")
