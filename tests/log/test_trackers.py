import gzip
import io
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from tests.launching import ROOT, TOY, command, rows, script, start, summary, train
from tests.support import algorithms
from tests.support.idioms import STEPS
from tests.support.launches import train_here, words

LOGIN = {"WANDB_MODE": None, "WANDB_API_KEY": 40 * "0"}


class StandIn(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        sent = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
        self.server.sent.append(sent)
        asked = sent.get("variables") or {}
        project = {"name": asked.get("project") or "made-up", "entity": {"name": asked.get("entity") or "me"}}
        bucket = {"id": "1", "name": asked.get("name"), "displayName": "a", "project": project}
        data = {"viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}"}, "model": None}
        data["upsertBucket"] = {"bucket": bucket | {"sweepName": asked.get("sweep")}, "inserted": True}
        data["createRunFiles"] = {"runID": "1", "uploadHeaders": [], "files": []}
        self.answer(json.dumps({"data": data}).encode())

    def do_GET(self):
        self.answer(b"")

    def answer(self, content):
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.sent, server.env = [], LOGIN | {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def places(server):
    runs = [each["variables"] for each in server.sent if "upsertBucket" in each.get("query", "")]
    return {(each["entity"], each["project"], each["name"]) for each in runs if each.get("project")}


@pytest.mark.slow
def test_wandb_goes_offline_by_itself_and_holds_one_whole_curve_after_a_resume(run):
    env = {"WANDB_MODE": None}
    train(run, TOY, "run.time_limit=0.001", env=env).ok()
    assert train(run, TOY, env=env).ok().err == ""
    # A segment's file is named for the run's id. Its folder also gets a number if two start in the same second.
    first, second = run.glob("wandb/offline-run-*/run-*.wandb")
    assert first.name == second.name
    latest = run / "wandb" / "latest-run"
    for key in ("train/loss", "val_ema/loss"):
        history = json.loads(command("wandb", "leet", "history", latest, "--keys", key, "--limit", 99).ok().out)
        assert [(row["_step"], row[key]) for row in history["rows"]] == [
            (r["step"], r[key]) for r in rows(run) if key in r
        ]
    told = json.loads(command("wandb", "leet", "summary", latest).ok().out)
    assert told["config"]["train"]["batch_size"] == 50

    script("eval.py", run, env=env).ok()
    evaluated = json.loads(command("wandb", "leet", "summary", latest).ok().out)
    assert evaluated["run_id"] != told["run_id"]
    assert told["run_id"].encode() in next(latest.glob("*.wandb")).read_bytes()  # as its group


@pytest.mark.slow
def test_a_run_continued_from_another_clone_is_the_same_run_and_its_link_is_printed(server, run):
    first = {"WANDB_PROJECT": "first-clone", "WANDB_ENTITY": "team"}
    shown = train(run, TOY, "run.time_limit=0.001", env=server.env | first).ok().out
    ((_, _, name),) = places(server)
    assert f"/team/first-clone/runs/{name}" in shown
    server.sent.clear()
    train(run, TOY, env=server.env).ok()
    assert places(server) == {("team", "first-clone", name)}


@pytest.mark.slow
def test_a_preempted_trial_says_so_and_its_rerun_continues_it(server, tmp_path):
    trial = server.env | {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial"}
    settings = ["train.py", f"--config={ROOT}/tests/toy.yaml"]
    for limit, is_preempted in [("0.001", True), ("null", False)]:
        server.sent.clear()
        script(*settings, f"run.time_limit={limit}", env=trial, cwd=tmp_path).ok()
        assert any(each.get("preempting") for each in server.sent) == is_preempted
        assert [each["exitcode"] for each in server.sent if each.get("complete")] == [int(is_preempted)]
    (run,) = tmp_path.glob("runs/2*")
    assert summary(run)["status"] == "finished" and len((run / "launches.jsonl").read_text().splitlines()) == 2


@pytest.mark.slow
def test_a_login_without_a_network_goes_offline(run):
    assert "offline" in train(run, TOY, env=LOGIN).ok().err  # nothing listens at the tests' WANDB_BASE_URL
    assert list(run.glob("wandb/offline-run-*/*.wandb"))


@pytest.mark.slow
def test_the_command_wandb_disabled_is_obeyed(server, run, tmp_path):
    shutil.copy(ROOT / "tests/toy.yaml", tmp_path)
    env = server.env | {"WANDB_CONFIG_DIR": str(tmp_path)}
    command("wandb", "disabled", cwd=tmp_path, env=env).ok()
    train(run, "--config=toy.yaml", env=env, cwd=tmp_path).ok()
    assert not server.sent and not (run / "wandb").exists()


@pytest.mark.slow
def test_pictures_and_text_reach_the_folder_tensorboard_and_the_report_across_a_kill(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = words(
        algorithms.Drawing, "log.trackers=[tensorboard]", "checkpoint.every=6", "checkpoint.best_metric=null"
    )
    assert train(run, *settings, env={"KILL_AT": "11"}).statuses == [-9]
    assert train(run, *settings).ok().err == ""
    steps = [3, 6, 9, 12, 15, 16]
    assert [Image.open(run / f"media/val_ema/picture/step-{n}.png").getpixel((0, 0)) - 100 for n in steps] == steps
    assert Image.open(run / "media/val/plot/step-3.png").format == "PNG"
    assert [file.read_text() for file in run.glob("media/val/*/words/step-9.txt")] == ["<b>step 9"]

    (folder,) = (run / "tensorboard").iterdir()
    events = EventAccumulator(str(folder), {"images": 0, "scalars": 0}, purge_orphaned_data=False).Reload()
    for key in ("train/loss", "val_ema/loss"):
        assert [(each.step, each.value) for each in events.Scalars(key)] == [
            (row["step"], pytest.approx(row[key])) for row in rows(run) if key in row
        ]
    pictures = [(each.step, Image.open(io.BytesIO(each.encoded_image_string))) for each in events.Images("val/picture")]
    assert [(step, picture.getpixel((1, 1))[0]) for step, picture in pictures] == [(n, n) for n in steps]
    assert [each.step for each in events.Tensors("val/../words/text_summary")] == steps

    script("report.py", run, "--html", tmp_path / "page.html").ok()
    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.count("data:image/png") == 4 and "&lt;b&gt;step 16" in page and "<b>" not in page


@pytest.mark.slow
def test_a_tasks_own_wandb_log_loses_none_of_our_rows(run):
    train(run, *words(algorithms.Drawing), env={"WANDB_MODE": "offline", "OWN_LOG": "1"}).ok()

    def history(*keys):
        words = ["wandb", "leet", "history", run / "wandb" / "latest-run", "--keys", ",".join(keys), "--limit", 999]
        return [[row.get(key) for key in keys] for row in json.loads(command(*words).ok().out)["rows"]]

    assert [row for row in history("step", "train/loss") if row[1]] == [
        [row["step"], row["train/loss"]] for row in rows(run)
    ]
    assert len(history("mine")) == 3 * STEPS
    assert len(list(run.glob("wandb/latest-run/files/media/images/val/picture*.png"))) == 6


@pytest.mark.slow
def test_wandb_dying_costs_a_warning(run):
    job = start(run, TOY, "task.step_seconds=0.05", "wandb.mode=offline").reach(run, 3)
    services = [process for process in job.family() if "wandb" in process.name()]
    for service in services:
        service.kill()
    result = job.wait().ok()
    ours = result.err.partition("Exception ignored in atexit")[0]  # wandb's own exit handler may complain
    assert services and ours.count("warning: going on without wandb") == 1 and "Traceback" not in ours
    assert summary(run)["status"] == "finished"


def test_wandbs_exit_hook_has_a_time_limit(monkeypatch, tmp_path):
    import wandb

    from accelerate_template import init_wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    started = init_wandb({"a": 1}, tmp_path)
    limit = started.settings.finish_timeout
    wandb.teardown()
    assert 0 < limit < 120  # slurm/train.sbatch has so long to requeue


def test_a_tracker_starts_in_the_thread_that_it_logs_from(run, monkeypatch):
    from accelerate.tracking import TensorBoardTracker

    threads = set()
    for name in ("start", "log"):
        method = getattr(TensorBoardTracker, name)
        noted = lambda *args, method=method, **kwargs: threads.add(threading.get_ident()) or method(*args, **kwargs)  # noqa: E731
        monkeypatch.setattr(TensorBoardTracker, name, noted)
    train_here(run, "log.trackers=[tensorboard]", "train.steps=1")
    assert len(threads) == 1
