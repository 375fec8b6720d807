"""Two ways to look into the step in train.py, neither of which writes: train.overfit and run.replay."""

import copy
import functools
import itertools
import math
import reprlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from .config.schema import Config, Schedule
from .data.datasets import Endless
from .data.loader import Batch, MicroBatch
from .distributed.fsdp import local_part
from .distributed.group import all_gather_object
from .errors import RunError, UserError
from .files import strict_json
from .log.console import format_number, say, say_table
from .log.logger import describe_layout, layer_norms, parse_row, phase_key, read_lines
from .modules import eval_mode, tensors_in
from .project import changed_files, read_launches
from .startup import Setup
from .step.gradients import StepResult
from .step.loop import Loop, Parts
from .step.metrics import averages
from .step.optimizers import PhaseOptimizer
from .task import overrides

OVERFIT_STEPS = 200
SHOWN = 5  # examples and modules in a replay's report


def config_for_debugging(config: Config) -> Config:
    """Returns the config as it is, unless it asks for the check on one batch or for a replay."""
    if config.train.overfit:
        budget = {"steps": OVERFIT_STEPS, "epochs": None, "time": None, "rollouts": None}
        train = config.train.model_copy(update=budget | {"max_bad_steps": OVERFIT_STEPS, "compile": False})
        is_scheduled = config.schedule.kind != "none"
        schedule = Schedule(kind="cosine", warmup=0.05, decay=0, floor=0.5) if is_scheduled else config.schedule
        return config.model_copy(update={"train": train, "schedule": schedule})
    if config.run.replay:
        train, data = (
            config.train.model_copy(update={"max_bad_steps": 10**9}),
            config.data.model_copy(update={"workers": 0}),
        )
        return config.model_copy(update={"train": train, "data": data})
    return config


class NonFiniteWatch:
    """Notes each module whose output is not finite, in order, until it is closed."""

    def __init__(self, task: nn.Module) -> None:
        self.found: list[str] = []
        self._hooks = [
            module.register_forward_hook(functools.partial(self._see, name)) for name, module in task.named_modules()
        ]

    def begin(self, batch: Batch) -> None:
        self.found = [] if _is_finite([part.data for part in batch.parts]) else ["the batch itself"]

    def first(self) -> str | None:
        """Collective."""
        return next(itertools.chain(*all_gather_object(self.found)), None)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _see(self, name: str, module: nn.Module, _inputs: object, output: object) -> None:
        if not _is_finite(output):
            self.found.append(f"the output of {name or 'forward'} ({type(module).__name__})")


def _is_finite(value: object) -> bool:
    return all(tensor.to_dense().isfinite().all() for tensor in tensors_in(value))


class OverfitCheck(Loop):
    """The first check for a new task: repeats its first batch, and raises if it cannot learn that by heart."""

    def __init__(self, setup: Setup, parts: Parts, check_calls: bool) -> None:
        super().__init__(setup, parts, check_calls)
        self._may_try_evaluate = self._has_passed = False
        self.progress.rollouts = None  # so that the first one is not used up
        self.losses: dict[str | None, list[float]] = {}  # by phase
        self.without_gradient = {name for name, weight in self.task.named_parameters() if weight.requires_grad}
        self.watch = NonFiniteWatch(self.task)

    def load(self) -> Iterator[Batch]:
        batch = next(super().load())
        while True:
            self.watch.begin(batch)
            yield copy.deepcopy(batch)  # `forward` may change it

    def record(self, optimizer: PhaseOptimizer, result: StepResult) -> None:
        super().record(optimizer, result)
        if not result.sums:
            return
        self.losses.setdefault(optimizer.phase, []).append(loss := averages(result.sums)["loss"])
        if not result.items:
            _fail(["the first batch has nothing to learn from: the count of its loss is 0"])
        if not math.isfinite(loss) or not (result.usable or self.gradients.guard.fp16):
            _fail([f"at step {self.progress.step + 1}, {self.watch.first() or 'the gradient'} is not finite"])
        for name, parameter in self.task.named_parameters():
            if name in self.without_gradient and parameter.grad is not None and local_part(parameter.grad).any():
                self.without_gradient.remove(name)

    @property
    def is_finished(self) -> bool:
        return self.progress.done == 1

    def evaluation_is_due(self) -> bool:
        self.count_step()
        return False

    def write_log(self) -> None:
        if self.progress.step % 50 == 1 or self.progress.step == OVERFIT_STEPS:
            losses = [f"{phase or ''} loss {losses[-1]:.4g}".strip() for phase, losses in self.losses.items()]
            say(f"step {self.progress.step:>3}  {'  '.join(losses)}")

    def finish(self) -> dict[str, Any]:
        if not self._has_passed:
            self._judge()
            self._has_passed = True
        return {"status": "passed", "step": OVERFIT_STEPS}

    def _judge(self) -> None:
        findings = []
        # Phases often work against each other, as a GAN's do, so their losses need not fall.
        if (losses := self.losses.get(None)) and min(losses[-10:]) > losses[0] - abs(losses[0]) / 2:
            findings.append(
                f"the loss went from {losses[0]:.4g} to {losses[-1]:.4g} and did not halve: "
                "check optim.lr, and that the inputs determine the targets"
            )
        if names := set.intersection(*all_gather_object(self.without_gradient)):
            findings.append(f"these parameters never got a gradient: {', '.join(sorted(names))}")
        if findings:
            _fail(findings)
        learns = "The task learns one batch: the loss falls," if losses else "The phases ran on one batch:"
        say(f"{learns} every parameter gets a gradient, and all is finite.")


def _fail(findings: list[str]) -> NoReturn:
    raise RunError("\n  - ".join(["the task did not pass the check on one batch:", *findings]))


class Replay(Loop):
    """Repeats a run from the last checkpoint before a step, and reports on that step's examples and gradients."""

    def __init__(self, setup: Setup, parts: Parts, on_exit: ExitStack) -> None:
        super().__init__(setup, parts, check_calls=False)
        self._may_try_evaluate = False
        self.target: int = self.config.run.replay or 0
        self.run_dir = Path(on_exit.enter_context(tempfile.TemporaryDirectory()))  # for whatever the task writes
        self.logged = [row for line in read_lines(setup.folder.path / "metrics.jsonl") if (row := parse_row(line))]
        self.norms: dict[tuple[int, str | None], float] = {}  # by step and phase
        self.report: dict[str, Any] = {"step": self.target, "modules": {}, "examples": []}
        self.glimpses: dict[int, str] = {}  # by the place in the batch
        self.not_finite: str | None = None
        self._is_reported = False
        setup.loader.settings = setup.loader.settings._replace(keeps_draws=True)
        self._announce()

    @property
    def is_ending(self) -> bool:
        return self.progress.step >= self.target or self.is_finished

    def evaluation_is_due(self) -> bool:
        is_due = super().evaluation_is_due()
        return is_due and overrides(self.task, "after_eval") and self.progress.step < self.target

    def micro_batches(self, batch: Batch, optimizer: PhaseOptimizer) -> Iterator[Any]:
        if self.progress.step + 1 < self.target or optimizer in self.results:
            return super().micro_batches(batch, optimizer)
        return self._inspect(batch, optimizer)

    def record(self, optimizer: PhaseOptimizer, result: StepResult) -> None:
        is_first_pass, step = optimizer not in self.results, self.progress.step + 1
        super().record(optimizer, result)
        if self.config.train.time and self.logged:  # the clock drives the schedule, so it follows the run's
            steps, seconds = ([0, *(row[key] for row in self.logged)] for key in ("step", "train_seconds"))
            self.flags = self.flags._replace(seconds=float(np.interp(step, steps, seconds)))
        if is_first_pass and result.sums:
            self.norms[step, optimizer.phase] = result.grad_norm
        if is_first_pass and result.sums and step == self.target:
            loss = averages(result.sums)["loss"]
            self.report[f"train/{optimizer.phase}/loss" if optimizer.phase else "loss"] = loss
            self.report[phase_key("grad_norm", optimizer.phase)] = result.grad_norm
            self.report["modules"] |= layer_norms(self.task, optimizer.parameters())

    def finish(self) -> dict[str, Any]:
        if self.progress.step < self.target:
            raise UserError(f"run.replay is {self.target}, but the run ends at step {self.progress.step}")
        if not self._is_reported:
            self._is_reported = True
            verdict, is_error = self._compare_with_log()
            self._say_report(verdict)
            if is_error:
                if changed := changed_files(self.setup.folder.path):
                    raise RunError(f"{verdict} The code has changed since the run, in {', '.join(changed)}")
                raise RunError(f"{verdict} Has the data or a package changed? If not, `make test` tells the cause")
        return {"status": "replayed", **self.report}

    def _announce(self) -> None:
        loader, progress = self.setup.loader, self.progress
        if self.config.train.steps and self.target > self.config.train.steps:
            raise UserError(f"run.replay is {self.target}, but the run ends at step {self.config.train.steps}")
        start, steps = self.setup.folder.start or "the start", self.target - progress.step
        rows = {"replay": f"step {self.target} of {self.setup.folder.path}, from {start}, which takes {steps:,} steps"}
        if not (isinstance(loader.dataset, Endless) or loader.settings.has_own_order):
            first = progress.examples + (steps - 1) * loader.settings.batch_size
            end = int(min(first + loader.settings.batch_size, loader.settings.total or math.inf))
            rows["examples"] = ", ".join(map(str, loader.order.between(first, end))) if first < end else ""
        say_table(rows)

    def _inspect(self, batch: Batch, optimizer: PhaseOptimizer) -> Iterator[Any]:
        watch = NonFiniteWatch(self.task)
        if not self.report["examples"]:
            self._score_examples(batch)
        in_eval_mode = watch.found  # a compiled model runs no new hooks, so these may be all that there is
        watch.begin(batch)
        yield from super().micro_batches(batch, optimizer)
        watch.found += in_eval_mode
        self.not_finite = self.not_finite or watch.first()
        watch.close()

    def _score_examples(self, batch: Batch) -> None:
        """Every rank scores each example alone, in eval mode."""
        loader, device, draw = self.setup.loader, self.setup.accelerator.device, batch.draw
        assert draw
        with eval_mode(self.task), self.setup.accelerator.autocast():
            for position, index in enumerate(draw.indices.tolist()):
                places = range(self.progress.examples + position, self.progress.examples + position + 1)
                data = loader.collated(draw.dataset, draw.indices[position : position + 1], places)
                self.glimpses[position] = _glimpse(data, getattr(self.task, "tokenizer", None))
                loss = self._loss_alone(Batch([MicroBatch(data, False, places)], 1).to(device).parts[0])
                index = None if isinstance(loader.dataset, Endless) else index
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
                return f"{verdict} That can be so on another layout, and under train.time.", False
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
