import html
import json
import shutil
import statistics

import pytest
import yaml

from .launching import ROOT, TOY, Job, script, summary, train, wait_until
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
    sweep = ["sweep.py", TOY, f"run.dir={run}", "optim.lr=1e-3,3e-3,1e-2", "seed=0,1", "--jobs=2"]
    job = Job(*sweep)
    wait_until(lambda: job.logs[0].read_text().count("finished") >= 2, 200, job)
    job.kill()
    done = [file for file in run.glob("*/summary.json") if summary(file.parent)["status"] == "finished"]
    times = [file.stat().st_mtime_ns for file in done]
    assert f"{6 - len(done)} of them left" in script(*sweep).ok().out and 2 <= len(done) < 6
    assert [summary(file.parent)["status"] for file in run.glob("*/summary.json")] == ["finished"] * 6
    assert [file.stat().st_mtime_ns for file in done] == times


def test_wandbs_sweep_config_names_real_keys():
    sweep = yaml.safe_load((ROOT / "sweeps" / "wandb.yaml").read_text())
    chosen = [f"{key}={each.get('min') or each['values'][-1]}" for key, each in sweep["parameters"].items()]
    assert load_config(overrides=chosen) != load_config() and sweep["command"][-1] == "${args_no_hyphens}"


def test_the_report_ranks_settings_with_the_runs_own_numbers(tmp_path):
    name, runs = "<b>&[red]", tmp_path / "runs"
    for folder, seed, rate in [("slow", 0, 1e-4), (name, 0, 1e-2), ("twin", 1, 1e-2)]:
        train(runs / folder, TOY, f"seed={seed}", f"optim.lr={rate}").ok()
    train(runs / "stopped", TOY, "seed=2", "run.time_limit=0.001").ok()
    shutil.copytree(runs / "slow", runs / "broken")
    (runs / "broken" / "summary.json").write_text('{"form')
    with (runs / "broken" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 41, "tra')
    shutil.copytree(runs / "slow", runs / "live")
    (runs / "live" / "summary.json").write_text(json.dumps(summary(runs / "slow") | {"status": "running", "step": 0}))

    shown = script("report.py", runs, "--html", tmp_path / "page.html").ok().out
    settings, each_run = ([line.split() for line in table.splitlines()] for table in shown.split("\n\n")[1:3])
    losses = [summary(runs / folder)["metrics"]["val/loss"] for folder in (name, "twin")]
    assert settings[0][:4] == ["#", "optim.lr", "finished", "val/loss"]
    assert settings[1][:6] == [
        "1",
        "0.01",
        "2/3",
        f"{statistics.mean(losses):.4f}",
        "±",
        f"{statistics.stdev(losses):.2g}",
    ]
    found = {line[1]: line[3:6] for line in each_run}
    assert found[name] == ["finished", "40", f"{losses[0]:.4f}"] and found["stopped"][:2] == ["stopped", "1"]
    assert found["broken"][:2] == ["damaged", "40"] and found["live"][:2] == ["running", "40"]
    page = (tmp_path / "page.html").read_text("utf-8")
    assert html.escape(name) in page and "<b>" not in page and "https://" not in page
    assert all(f'alt="{key} against' in page for key in ("val/loss", "lr", "grad_norm", "clip_threshold"))
