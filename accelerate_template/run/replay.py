"""run.replay: repeats a step of a run through train.py, and looks into it. It writes nothing."""

import functools
import itertools
import math
import reprlib
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config.schema import Config
from ..console import say, say_table
from ..data.batch import Batch, MicroBatch
from ..data.datasets import is_indexed
from ..errors import RunError, UserError
from ..files import strict_json
from ..log.code import name_files
from ..log.display import format_number
from ..log.launches import changed_files, describe_layout, read_launches
from ..log.logger import parse_row, read_lines
from ..log.window import layer_norms, phase_key
from ..model.metrics import averages
from ..model.modes import eval_mode
from ..step.gradients import StepResult
from ..step.optimizers import PhaseOptimizer
from ..task import overrides
from .loop import Loop
from .non_finite_watch import NonFiniteWatch
from .setup import Setup
from .state import Parts

SHOWN = 5  # examples and modules in a replay's report


def config_for_replay(config: Config) -> Config:
    """Returns the config as it is, unless it asks for a replay."""
    if not config.run.replay:
        return config
    train = config.train.model_copy(update={"max_bad_steps": 10**9})
    return config.model_copy(update={"train": train, "data": config.data.model_copy(update={"workers": 0})})


class Replay(Loop):
    """Repeats a run from the last checkpoint before a step, and reports on that step's examples and gradients."""

    def __init__(self, setup: Setup, parts: Parts, on_exit: ExitStack) -> None:
        super().__init__(setup, parts, loop_code=None)
        self.target: int = self.config.run.replay or 0
        scratch = Path(on_exit.enter_context(tempfile.TemporaryDirectory()))  # for whatever the task writes
        self.task.run_info = self.task.run_info._replace(dir=scratch)
        self.logged = [row for line in read_lines(setup.folder.path / "metrics.jsonl") if (row := parse_row(line))]
        self.norms: dict[tuple[int, str | None], float] = {}  # by step and phase
        self.report: dict[str, Any] = {"step": self.target, "modules": {}, "examples": []}
        self.glimpses: dict[int, str] = {}  # by the place in the batch
        self.not_finite: str | None = None
        self._is_reported = False
        setup.loader.settings = setup.loader.settings._replace(keeps_draws=True)
        if self.config.train.time and self.logged:  # the clock drives the schedule, so it follows the run's
            steps, seconds = ([0, *(row[key] for row in self.logged)] for key in ("step", "train_seconds"))
            self.clock = lambda: float(np.interp(self.progress.step + 1, steps, seconds))
        self._announce()

    def before_pass(self, batch: Batch, optimizer: PhaseOptimizer) -> None:
        if self.progress.step + 1 == self.target:
            self._watch = NonFiniteWatch(self.task)
            if not self.report["examples"]:
                self._score_examples(batch)
            self._in_eval_mode = self._watch.found  # a compiled model runs no new hooks, so these may be all
            self._watch.begin(batch)

    def after_pass(self, optimizer: PhaseOptimizer, result: StepResult) -> None:
        step = self.progress.step + 1
        if result.sums:
            self.norms[step, optimizer.phase] = result.grad_norm
        if result.sums and step == self.target:
            self.report[f"train/{optimizer.phase}/loss" if optimizer.phase else "loss"] = self.batch_loss
            self.report[phase_key("grad_norm", optimizer.phase)] = result.grad_norm
            self.report["modules"] |= layer_norms(self.task, optimizer.parameters())
        if step == self.target:
            self._watch.found += self._in_eval_mode
            self.not_finite = self.not_finite or self._watch.first()
            self._watch.close()

    def should_evaluate(self) -> bool:
        return super().should_evaluate() and overrides(self.task, "after_eval") and self.progress.step < self.target

    def should_end(self) -> bool:
        return self.progress.step >= self.target or self.setup.is_finished

    def finish(self) -> dict[str, Any]:
        if self.progress.step < self.target:
            raise UserError(f"run.replay is {self.target}, but the run ends at step {self.progress.step}")
        if not self._is_reported:
            self._is_reported = True
            verdict, is_error = self._compare_with_log()
            self._say_report(verdict)
            if is_error:
                if changes := self._later_changes():
                    raise RunError(f"{verdict} The run has since gone on with other settings: {'; '.join(changes)}")
                if changed := changed_files(self.setup.folder.path):
                    raise RunError(f"{verdict} The code has changed since the run, in {name_files(changed)}")
                raise RunError(f"{verdict} Has the data or a package changed? If not, `make test` tells the cause")
        return {"status": "replayed", **self.report}

    def _later_changes(self) -> list[str]:
        launches = read_launches(self.setup.folder.path)[1:]
        later = [launch for launch in launches if launch["step"] > self.first_step]
        return [change for launch in later for change in launch.get("changes", [])] + self.setup.folder.changes

    def _announce(self) -> None:
        loader, progress = self.setup.loader, self.progress
        if self.config.train.steps and self.target > self.config.train.steps:
            raise UserError(f"run.replay is {self.target}, but the run ends at step {self.config.train.steps}")
        start, steps = self.setup.folder.start or "the start", self.target - progress.step
        rows = {"replay": f"step {self.target} of {self.setup.folder.path}, from {start}, which takes {steps:,} steps"}
        if is_indexed(loader.dataset) and not loader.settings.has_own_order:
            first = progress.examples + (steps - 1) * loader.settings.batch_size
            end = int(min(first + loader.settings.batch_size, loader.settings.total or math.inf))
            rows["examples"] = ", ".join(map(str, loader.order.between(first, end))) if first < end else ""
        say_table(rows)

    def _score_examples(self, batch: Batch) -> None:
        """Every rank scores each example alone, in eval mode."""
        loader, device, draw = self.setup.loader, self.setup.accelerator.device, batch.draw
        with eval_mode(self.task), self.setup.accelerator.autocast():
            for position, index in enumerate(draw.indices.tolist()) if draw else ():
                assert draw
                if not (part := loader.micro_batch(draw, range(position, position + 1), self.progress.examples, [])):
                    continue
                self.glimpses[position] = _glimpse(part.data, getattr(self.task, "tokenizer", None))
                loss = self._loss_alone(Batch([part], 1).to(device).parts[0])
                index = index if is_indexed(loader.dataset) else None
                self.report["examples"].append({"index": index, "position": position, "loss": loss})
        self.report["examples"].sort(key=_worst_first)

    def _loss_alone(self, part: MicroBatch) -> float | None:
        try:
            sums, _, was_gathered = self.setup.evaluator.forward(part)
        except Exception:  # many a model or loss needs more than one example
            if self.gradients.sharded:  # which could not go on
                raise
            return None
        has_items = any(count for name, (_, count) in sums.items() if name.partition("/")[0] == "loss")
        return averages(sums)["loss"] if has_items and not was_gathered else None

    def _compare_with_log(self) -> tuple[str, bool]:
        """Returns the verdict, and whether it is an error. Every norm that the log has of these steps is compared."""
        compared = []
        for row, optimizer in itertools.product(self.logged, self.parts.optimizers):
            key = functools.partial(phase_key, phase=optimizer.phase)
            for step, name in [
                (row["step"], key("grad_norm")),
                (row.get(key("grad_norm_max_step"), 0), key("grad_norm_max")),
            ]:
                if name in row and (step, optimizer.phase) in self.norms:
                    compared.append(
                        (step, math.nan if row[name] is None else row[name], self.norms[step, optimizer.phase])
                    )
        if not compared:
            return "The log has no gradient norm of these steps to compare with.", False
        for step, logged, found in sorted(compared):
            if not (math.isclose(logged, found, rel_tol=1e-6) or not (math.isfinite(logged) or math.isfinite(found))):
                verdict = (
                    f"The replay differs from the log: at step {step}, grad_norm is {found:.7g} and was {logged:.7g}."
                )
                if self._must_agree():
                    return verdict, True
                return f"{verdict} That can be so on other processes, and under train.time.", False
        return f"The replay agrees with the log, which has gradient norms up to step {max(compared)[0]}.", False

    def _must_agree(self) -> bool:
        loader, step = self.setup.loader, self.target
        now = describe_layout(
            self.setup.accelerator, self.gradients.sharded, loader.shares(loader.settings.batch_size), 0
        )
        launches = read_launches(self.setup.folder.path)
        starts = [launch["step"] for launch in launches[1:]] + [step]
        of_these_steps = [
            launch
            for launch, end in zip(launches, starts, strict=False)
            if launch["step"] < step and end > self.first_step
        ]
        is_same_layout = all(launch.get(key) == now[key] for launch in of_these_steps for key in now if key != "step")
        is_repeatable = now["device"] == "cpu" or self.config.train.deterministic
        return bool(of_these_steps) and is_same_layout and is_repeatable and not self.config.train.time

    def _say_report(self, verdict: str) -> None:
        numbers = {key: value for key, value in self.report.items() if key not in ("step", "modules", "examples")}
        say(f"\nstep {self.target}  " + "  ".join(f"{key} {format_number(value)}" for key, value in numbers.items()))
        say("\nthe examples with the highest loss:")
        for example in self.report["examples"][:SHOWN]:
            place = (
                f"number {example['position']} of the batch"
                if example["index"] is None
                else f"index {example['index']}"
            )
            loss = "unknown" if example["loss"] is None else format_number(example["loss"])
            say(f"  {place}, loss {loss}: {self.glimpses[example['position']]}")
        say("\nthe modules with the largest gradients:")
        by_size = sorted(self.report["modules"].items(), key=lambda item: _worst_first({"loss": item[1]["grad_norm"]}))
        for name, norms in by_size[:SHOWN]:
            gradient, weights = format_number(norms["grad_norm"]), format_number(norms["weight_norm"])
            say(f"  {name or 'the task'}: {gradient}, on weights of {weights}")
        say(f"\nThe first that is not finite is {self.not_finite}." if self.not_finite else "\nEvery output is finite.")
        say(verdict)
        say(strict_json(self.report))


def _worst_first(example: Mapping[str, Any]) -> float:
    loss = example["loss"]
    return math.inf if loss is None else -loss if math.isfinite(loss) else -math.inf


def _glimpse(data: Any, tokenizer: Any) -> str:
    """Returns a line on a micro-batch of one example: its tokens as text, and of other tensors a few numbers."""
    if isinstance(data, Mapping):
        return "  ".join(f"{key}={_glimpse(value, tokenizer)}" for key, value in data.items())[:300]
    if isinstance(data, list | tuple):
        return "  ".join(_glimpse(value, tokenizer) for value in data[:6])[:300]
    if not isinstance(data, torch.Tensor) or data.is_complex():
        return reprlib.repr(data)
    values = data.detach().to_dense().flatten().cpu()
    if hasattr(tokenizer, "decode") and values.dtype == torch.long and len(values) > 3 and values.min() >= 0:
        return repr(tokenizer.decode(values[:40].tolist()))
    shown = ", ".join(f"{value:.4g}" for value in values[:4].tolist())
    if len(values) <= 4:
        return shown if len(values) == 1 else f"[{shown}]"
    return f"[{shown}, ... {len(values):,} from {values.min().item():.4g} to {values.max().item():.4g}]"
