"""The real client of wandb, online, against a stand-in on the loopback address that notes what it is sent."""

import gzip
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ..launching import ROOT, TOY, command, script, summary, train

pytestmark = pytest.mark.slow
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


def test_a_run_continued_from_another_clone_is_the_same_run_and_its_link_is_printed(server, run):
    first = {"WANDB_PROJECT": "first-clone", "WANDB_ENTITY": "team"}
    shown = train(run, TOY, "run.time_limit=0.001", env=server.env | first).ok().out
    ((_, _, name),) = places(server)
    assert f"/team/first-clone/runs/{name}" in shown
    server.sent.clear()
    train(run, TOY, env=server.env).ok()
    assert places(server) == {("team", "first-clone", name)}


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


def test_a_login_without_a_network_goes_offline(run):
    assert "offline" in train(run, TOY, env=LOGIN).ok().err  # nothing listens at the tests' WANDB_BASE_URL
    assert list(run.glob("wandb/offline-run-*/*.wandb"))


def test_the_command_wandb_disabled_is_obeyed(server, run, tmp_path):
    shutil.copy(ROOT / "tests/toy.yaml", tmp_path)
    env = server.env | {"WANDB_CONFIG_DIR": str(tmp_path)}
    command("wandb", "disabled", cwd=tmp_path, env=env).ok()
    train(run, "--config=toy.yaml", env=env, cwd=tmp_path).ok()
    assert not server.sent and not (run / "wandb").exists()
