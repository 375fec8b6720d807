"""How a run is asked to stop: by a signal, by its time limit, or by its launcher's death."""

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

from ..console import silence
from ..redaction import hide, hide_argument
from .shutdown import this_process

ALWAYS_HANDLED = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STOP_SIGNALS = (*ALWAYS_HANDLED, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR2, signal.SIGXCPU)


class StopRequest:
    """Turns signals, the time limit and the launcher's death into `is_wanted`.

    The loop puts that into the step's all-reduce, so that all ranks save and stop after the same step.
    """

    def __init__(self, time_limit: float | None) -> None:
        self.started, self.time_limit = time.monotonic(), time_limit
        self.command = list(map(hide_argument, _launch_command()))
        self._was_asked = False
        self._parent = int(os.environ.get("SWEEP_PID") or os.getppid())
        self._terminals = [file for file in (sys.stdout, sys.stderr) if file.isatty()]
        self._first_interrupt = math.inf
        self._undo = ExitStack()

    @property
    def is_wanted(self) -> bool:
        is_late = self.time_limit is not None and time.monotonic() > self.started + self.time_limit
        return is_late or self.was_signalled

    @property
    def was_signalled(self) -> bool:
        return self._was_asked or this_process.got_sigusr1

    def listen(self) -> None:
        """Takes over the signals. Until then SIGTERM and Ctrl-C end the process at once, as nothing needs saving."""
        if threading.current_thread() is not threading.main_thread():  # only that one gets signals
            return
        for number in stop_signals():
            earlier_handler = signal.signal(number, self._handle) or signal.SIG_DFL
            self._undo.callback(signal.signal, number, earlier_handler)
        if this_process.is_script:
            reader, writer = os.pipe()
            os.set_blocking(writer, False)
            os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
            self._undo.callback(os.close, writer)
            self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            threading.Thread(target=self._watch, args=[reader], daemon=True).start()

    def close(self) -> None:
        """Gives the signals back to their earlier handlers."""
        self._undo.close()

    def command_to_continue(self, folder: Path) -> str:
        setting = hide(f"run.dir={folder}")
        return shlex.join(self.command if setting in self.command else [*self.command, setting])

    def _handle(self, number: int, _frame: object) -> None:
        self._was_asked = True
        if number == signal.SIGHUP:
            for file in self._terminals:
                if not file.isatty():  # it has hung up, and the task's own `print` would raise
                    silence(file)
        if not this_process.is_script and self._is_second_ctrl_c(number):
            raise KeyboardInterrupt

    def _is_second_ctrl_c(self, number: int) -> bool:
        """Launchers turn one Ctrl-C into several signals, and the second Ctrl-C into SIGTERM."""
        if number == signal.SIGINT:
            self._first_interrupt = min(self._first_interrupt, time.monotonic())
        return number in (signal.SIGINT, signal.SIGTERM) and time.monotonic() >= self._first_interrupt + 1

    def _watch(self, reader: int) -> None:
        """A thread sees a second Ctrl-C even while the main one is stuck in a collective."""
        has_launcher = os.environ.keys() & {"TORCHELASTIC_RUN_ID", "ACCELERATE_USE_CPU", "SWEEP_PID"}
        with open(reader, "rb", buffering=0) as signals:
            while True:
                if has_launcher and os.getppid() != self._parent:
                    self._was_asked = True
                if select.select([signals], [], [], 0.5)[0]:
                    if not (received := signals.read(1)):
                        return
                    if self._is_second_ctrl_c(received[0]):
                        os._exit(130)


def stop_signals() -> list[signal.Signals]:
    """Returns the signals to act on: not those that `nohup` ignores, or that the user's code has a use for."""
    return [number for number in STOP_SIGNALS if number in ALWAYS_HANDLED or signal.getsignal(number) == signal.SIG_DFL]


def _launch_command() -> list[str]:
    """Returns the command as the user typed it, with its launcher."""
    with suppress(psutil.Error):
        argv = psutil.Process(os.getppid()).cmdline()
        for start, word in enumerate(argv[:3]):
            if Path(word).name in ("accelerate", "torchrun", "mpirun") and argv[-len(sys.argv) :] == sys.argv:
                return [Path(word).name, *argv[start + 1 :]]
    return ["python", *sys.argv]
