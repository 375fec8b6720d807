"""Keeps a second launch out of a run in a bucket.

The lease is the file .lease-N with the highest number. A launch takes it by making the next one, which only one can.
It writes it again every few seconds, and whoever sees no change for long enough may take over. No clocks are compared.
"""

import json
import math
import os
import re
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..console import note
from ..errors import RunError, UserError
from ..remote import ask, listing, url_of

DEFAULT_SECONDS, MOST_SECONDS = 30, 80
# With other options, fsspec gives another client than the one that is busy with uploads.
OWN_CONNECTIONS: dict[str, Any] = {"use_listings_cache": False}
NAME = re.compile(r"\.lease-(\d+)")


class Lease:
    """Any process that has the token can `confirm` it. The one that calls `acquire` renews it."""

    def __init__(self, run: Path, token: str) -> None:
        self.run, self.token, self.number = run, token, 0
        self.seconds = min(float(os.environ.get("LEASE_SECONDS", DEFAULT_SECONDS)), MOST_SECONDS)
        self.is_lost, self._confirmed = False, -math.inf
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def acquire(self) -> None:
        number, content = self._newest()
        while content.get("token") != self.token:
            if not content.get("token") or self._is_dead(number, content):
                try:
                    self._write(number + 1, self.token, "create")
                except FileNotFoundError:
                    raise UserError(f"run.dir: the bucket of {self.run} does not exist") from None
                except FileExistsError:  # another launch was quicker, or our own first try did arrive
                    pass
            number, content = self._newest()
        self.number = number
        with suppress(FileNotFoundError):
            ask(url_of(self._file(number - 1)), lambda filesystem, key: filesystem.rm_file(key))
        self._renewer.start()

    def confirm(self, unless_recent: bool = False) -> None:
        if not (unless_recent and time.monotonic() < self._confirmed + self.seconds / 6):
            asked, is_ours = time.monotonic(), self._newest()[1].get("token") == self.token
            self._confirmed, self.is_lost = asked, self.is_lost or not is_ours
        self.check()

    def check(self) -> None:
        """Goes by the last renewal, and asks nothing."""
        if self.is_lost:
            raise RunError(f"another launch has taken {self.run} over, or it was deleted, so this one ends")

    def release(self, remove: bool = False) -> None:
        """The file stays, so that a launch which only seemed dead can never hold the highest number again."""
        if self._renewer.is_alive():
            self._ended.set()
            self._renewer.join()
            if remove:
                ask(url_of(self._file(self.number)), lambda filesystem, key: filesystem.rm_file(key))
            elif not self.is_lost:
                self._write(self.number, None, "overwrite")

    def _keep_renewing(self) -> None:
        while not (self._ended.wait(self.seconds / 6) or self.is_lost):
            with suppress(UserError, RunError, OSError):  # the next save says so
                self.confirm()
                self._write(self.number, self.token, "overwrite")

    def _is_dead(self, number: int, content: dict[str, Any]) -> bool:
        """Returns False if the lease has been given up meanwhile. Counts only the time in which the store answers."""
        seconds = min(float(content.get("seconds", self.seconds)), MOST_SECONDS)
        note(f"{self.run} may be in use by another launch, so this one waits up to {seconds:g} s")
        for _ in range(15):
            time.sleep(seconds / 15)
            if (newest := self._newest()) != (number, content):
                if newest[1].get("token"):
                    raise UserError(f"{self.run} is in use by another launch")
                return False
        return True

    def _newest(self) -> tuple[int, dict[str, Any]]:
        while True:
            found = [NAME.fullmatch(path.name) for path in listing(self.run, recursive=False, **OWN_CONNECTIONS)]
            if not (number := max((int(each[1]) for each in found if each), default=0)):
                return 0, {}
            with suppress(FileNotFoundError):  # a newer one has replaced it
                text = ask(
                    url_of(self._file(number)), lambda filesystem, key: filesystem.cat_file(key), **OWN_CONNECTIONS
                )
                with suppress(ValueError):
                    return number, dict(json.loads(text))
                return number, {}

    def _write(self, number: int, token: str | None, mode: str) -> None:
        content = json.dumps(
            {"format": 1, "token": token, "seconds": self.seconds, "renewal": secrets.token_hex(4)}
        ).encode()
        ask(
            url_of(self._file(number)),
            lambda filesystem, key: filesystem.pipe_file(key, content, mode=mode),
            **OWN_CONNECTIONS,
        )

    def _file(self, number: int) -> Path:
        return self.run / f".lease-{number}"
