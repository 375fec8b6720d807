"""Turns signals, the time limit and the launcher's death into a wish to stop, which the loop acts on."""

import os
import select
import shlex
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class Stop:
    def __init__(self, time_limit: float | None) -> None:
        self.started, self.time_limit = time.monotonic(), time_limit
        self.asked = False
        self.parent, self.command = int(os.environ.get("SWEEP_PID") or os.getppid()), launch_command()
        signal.signal(signal.SIGUSR1, self._ask)  # the others end the process at once, until there is work to save

    @property
    def is_wanted(self) -> bool:
        return self.asked or (self.time_limit is not None and time.monotonic() > self.started + self.time_limit)

    def listen(self) -> None:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        signal.set_wakeup_fd(writer)
        for each in STOP_SIGNALS:
            signal.signal(each, self._ask)
        threading.Thread(target=self._watch, args=[reader], daemon=True).start()

    def _ask(self, *_: object) -> None:
        self.asked = True

    def _watch(self, signals: int) -> None:
        """A thread sees a second Ctrl-C even while the main one is stuck in a collective."""
        launched = os.environ.keys() & {"TORCHELASTIC_RUN_ID", "ACCELERATE_USE_CPU", "SWEEP_PID"}
        interrupted = None
        while True:
            if launched and os.getppid() != self.parent:
                self.asked = True
            received = os.read(signals, 1)[0] if select.select([signals], [], [], 0.5)[0] else None
            # Launchers turn one Ctrl-C into several signals, and the second Ctrl-C into SIGTERM.
            if interrupted and received in (signal.SIGINT, signal.SIGTERM) and time.monotonic() >= interrupted + 1:
                os._exit(130)
            if received == signal.SIGINT:
                interrupted = interrupted or time.monotonic()

    def command_to_continue(self, folder: Path) -> str:
        setting = f"run.dir={folder}"
        return shlex.join(self.command if setting in self.command else [*self.command, setting])


def launch_command() -> list[str]:
    """The command as the user typed it, with its launcher."""
    with suppress(psutil.Error):
        words = psutil.Process(os.getppid()).cmdline()
        for start, word in enumerate(words[:3]):
            if Path(word).name in ("accelerate", "torchrun", "mpirun") and words[-len(sys.argv) :] == sys.argv:
                return [Path(word).name, *words[start + 1 :]]
    return ["python", *sys.argv]
