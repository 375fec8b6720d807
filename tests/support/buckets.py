"""An S3 server on the loopback address, and a proxy before it that can misbehave.

With S3_ENDPOINT set, the tests use that server instead of moto's.
"""

import http.client
import os
import random
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import s3fs

from accelerate_template.testing.launching import free_port, wait_until

# In pieces, or a run would leave this file out of its copy of the code.
CREDENTIALS = dict(
    zip(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], ["made-up" + "-name", "made-up" + "-0123456789"], strict=True)
)


@contextmanager
def s3_server():
    """Gives its host and port."""
    if address := os.environ.get("S3_ENDPOINT"):
        yield address
        return
    port, quiet = free_port(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], **quiet) as server:
        try:
            wait_until(lambda: _answers(port))
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Forwarding(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward(self):
        proxy = self.server
        proxy.requests.append(f"{self.command} {self.path}")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT" and proxy.detains and proxy.detains in self.path:
            proxy.detains = ""
            proxy.held.set()
            proxy.let_go.wait()
        if self.command == "PUT" and proxy.holds and proxy.holds in self.path:
            proxy.held.set()
            while proxy.holds:
                time.sleep(0.02)
            self.close_connection = True
            return
        with proxy.link:
            time.sleep(len(body) / proxy.bytes_a_second)
        fault = proxy.always or (
            proxy.dice.choice(["drop", "lose", "refuse", "delay"]) if proxy.dice.random() < proxy.faults else ""
        )
        time.sleep(0.3 * (fault == "delay"))
        if fault in ("refuse", "forbid"):
            code = b"SlowDown" if fault == "refuse" else b"InvalidAccessKeyId"
            text = b"<Error><Code>%s</Code><Message>%s</Message></Error>" % (code, code)
            return self.answer(503 if fault == "refuse" else 403, [("Content-Length", len(text))], text)
        self.close_connection = fault in ("drop", "lose")
        if fault != "drop":  # to lose is to do it, and not answer
            connection = http.client.HTTPConnection(proxy.target)
            connection.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = connection.getresponse()
            content, headers = response.read(), response.getheaders()
            headers = [each for each in headers if each[0].lower() not in ("connection", "transfer-encoding")]
            headers += [("Content-Length", len(content))] * (response.getheader("Content-Length") is None)
            if self.command == "PUT" and response.status == 200:
                proxy.uploads.append(self.path)
            if fault != "lose":
                self.answer(response.status, headers, content)

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = forward

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *args):
        pass


class Bucket(ThreadingHTTPServer):
    """A new bucket, and the proxy through which runs reach it. `files` goes past the proxy."""

    daemon_threads, request_queue_size = True, 64

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Forwarding)
        self.target, self.requests, self.dice = target, [], random.Random(0)
        self.uploads, self.faults, self.always = [], 0, ""
        self.holds, self.held = "", threading.Event()  # uploads with this in their name wait, and are then dropped
        self.detains, self.let_go = "", threading.Event()  # the next such upload arrives only when it is let go
        self.bytes_a_second, self.link = float("inf"), threading.Lock()
        key, secret = CREDENTIALS.values()
        self.files = s3fs.S3FileSystem(
            key=key, secret=secret, endpoint_url=f"http://{target}", use_listings_cache=False
        )
        self.files.mkdir(name := f"test-{secrets.token_hex(6)}")
        self.url = f"s3://{name}"
        self.env = CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}"}
        self.env |= {"AWS_EC2_METADATA_DISABLED": "true"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def get_request(self):
        connection, address = super().get_request()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection, address

    def handle_error(self, *args):
        pass  # a client was killed

    def wait_for_upload(self, pattern, job):
        """Waits for the next one. To poll the server instead would starve the run of it."""
        self.uploads.clear()
        wait_until(lambda: any(re.search(pattern, path) for path in self.uploads), 120, job)

    def names(self, run):
        return {name.partition(f"/{run}/")[2] for name in self.files.find(f"{self.url}/{run}")}

    def contents(self, run):
        return {name: self.files.cat(f"{self.url}/{run}/{name}") for name in self.names(run) if ".lease" not in name}

    def download(self, run, folder):
        self.files.get(f"{self.url}/{run}/", f"{folder}/", recursive=True)
        return folder

    def fetched(self):
        """Returns the keys that were read since the last call."""
        keys = [
            line.partition(self.url[4:] + "/")[2]
            for line in self.requests
            if line.startswith("GET") and "?" not in line
        ]
        self.requests.clear()
        return keys
