"""Turns signals, the time limit and the launcher's death into a wish to stop, which the loop acts on."""

import math
import os
import select
import shlex
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from .console import silence

OURS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STOP_SIGNALS = (*OURS, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR2, signal.SIGXCPU)
_is_script, _asked_early = threading.Event(), threading.Event()


def own_the_process() -> None:
    """For a script, as opposed to a notebook. SIGTERM and SIGINT still end it at once, until there is work to save."""
    _is_script.set()
    signal.signal(signal.SIGUSR1, lambda *_: _asked_early.set())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])  # which the package held back during the imports


def stop_signals() -> list[signal.Signals]:
    """Without those that `nohup` ignores, or that the user's code has a use for."""
    return [each for each in STOP_SIGNALS if each in OURS or signal.getsignal(each) == signal.SIG_DFL]


def owns_the_process() -> bool:
    return _is_script.is_set()


class Stop:
    def __init__(self, time_limit: float | None) -> None:
        self.started, self.time_limit = time.monotonic(), time_limit
        self.asked = False
        self.parent, self.command = int(os.environ.get("SWEEP_PID") or os.getppid()), launch_command()
        self.terminals = [file for file in (sys.stdout, sys.stderr) if file.isatty()]
        self._interrupted = math.inf
        self._undo = ExitStack()

    @property
    def is_wanted(self) -> bool:
        is_late = self.time_limit is not None and time.monotonic() > self.started + self.time_limit
        return self.asked or is_late or _asked_early.is_set()

    def listen(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # only that one gets signals
            return
        for each in stop_signals():
            self._undo.callback(signal.signal, each, signal.signal(each, self._ask) or signal.SIG_DFL)
        if owns_the_process():
            reader, writer = os.pipe()
            os.set_blocking(writer, False)
            os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
            self._undo.callback(os.close, writer)
            self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            threading.Thread(target=self._watch, args=[reader], daemon=True).start()

    def close(self) -> None:
        """Gives the signals back to their earlier handlers."""
        self._undo.close()

    def _ask(self, received: int, _: object) -> None:
        self.asked = True
        for file in (sys.stdout, sys.stderr) if received == signal.SIGHUP else ():
            if file in self.terminals and not file.isatty():  # it has hung up, and the task's own `print` would raise
                silence(file)
        if not owns_the_process() and self._insists(received):
            raise KeyboardInterrupt

    def _insists(self, received: int) -> bool:
        """Launchers turn one Ctrl-C into several signals, and the second Ctrl-C into SIGTERM."""
        if received == signal.SIGINT:
            self._interrupted = min(self._interrupted, time.monotonic())
        return received in (signal.SIGINT, signal.SIGTERM) and time.monotonic() >= self._interrupted + 1

    def _watch(self, reader: int) -> None:
        """A thread sees a second Ctrl-C even while the main one is stuck in a collective."""
        launched = os.environ.keys() & {"TORCHELASTIC_RUN_ID", "ACCELERATE_USE_CPU", "SWEEP_PID"}
        with open(reader, "rb", buffering=0) as signals:
            while True:
                if launched and os.getppid() != self.parent:
                    self.asked = True
                if select.select([signals], [], [], 0.5)[0]:
                    if not (received := signals.read(1)):
                        return
                    if self._insists(received[0]):
                        os._exit(130)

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
