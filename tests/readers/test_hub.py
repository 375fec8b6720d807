"""Hub names, against a stand-in on the loopback address."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.launching import command, summary

FIRST, SECOND, THIRD = ("1" * 40, "2" * 40, "3" * 40)


def table(rows):
    return ("x,label\n" + "".join(f"{number + rows / 100},{number % 2}\n" for number in range(rows))).encode()


FILES = {"train.csv": table(30), "validation.csv": table(7), "test.csv": table(9)}


COMMITS = {FIRST: FILES, SECOND: FILES | {"notes.md": b"new"}, THIRD: FILES | {"validation.csv": table(8)}}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        commit = next((each for each in COMMITS if each in path), self.server.head)
        files, name = COMMITS[commit], path.rpartition("/")[2]
        listing = [
            {"type": "file", "path": each, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for each, content in files.items()
        ]
        body = None
        if "/resolve/" in path:
            body = files.get(name)
            self.server.fetched += [name] * (self.command == "GET")
        elif re.search(r"/(tree|paths-info)/\w+/?$", path):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = json.dumps(listing).encode()
        elif re.fullmatch(r"/api/datasets/lab/flats(/revision/\w+)?", path):
            about = {"id": "lab/flats", "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            body = json.dumps(about).encode()
        self.send_response(404 if body is None else 200)
        headers = {
            "X-Repo-Commit": commit,
            "ETag": hashlib.sha1(body or b"").hexdigest(),
            "Content-Length": len(body or b""),
        }
        for header, value in (headers | ({"X-Error-Code": "EntryNotFound"} if body is None else {})).items():
            self.send_header(header, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.head, server.fetched = FIRST, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_only_the_named_splits_are_fetched_and_only_their_content_counts(hub, run, tmp_path):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
    env |= {
        "HF_DATASETS_CACHE": str(tmp_path / "cache"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }

    def launch(folder, val_path, **more):  # a new process, as the libraries read their address on import
        words = [f"run.dir={folder}", "data.path=lab/flats", f"data.val_path={val_path}", "run.time_limit=0.001"]
        return command("python", "train.py", *words, "eval.every=1", env=env | more)

    launch(run, "lab/flats@validation").ok()
    assert summary(run)["val_count"] == 7 and {*hub.fetched} & FILES.keys() == {"train.csv", "validation.csv"}
    launch(run, "lab/flats@validation", HF_HUB_OFFLINE="1").ok()
    hub.head = SECOND
    launch(run, "lab/flats@validation").ok()
    hub.head = THIRD
    launch(run, "lab/flats@validation").refused("data.val_path: the content")
    launch(run, f"lab/flats@validation#{FIRST}").ok()
    assert summary(run)["step"] == 4
    launch(tmp_path / "other", "lab/flats").ok()
    assert summary(tmp_path / "other")["val_count"] == 8  # the third commit's validation part
