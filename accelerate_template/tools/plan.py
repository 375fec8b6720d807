"""Says what a run would need on each device, by running one step on tensors that have shapes and no values.

torch has no public interface for that yet. Its private tools are imported where they are used, and only here.
"""

import math
import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ..config.schema import Config
from ..console import say
from ..distributed.accelerator import Layout, read_layout
from ..distributed.devices import DTYPES, default_dtype
from ..distributed.fsdp import local_part, make_mesh, shard
from ..errors import UserError
from ..model.ddp import wants_overlap
from ..model.frozen import saved_tensors
from ..model.large_models import without_weights
from ..model.metrics import Mean
from ..model.modes import begin_training
from ..model.modules import get_param_count, map_leaves, tensors_in
from ..model.recompute import checkpoint_activations
from ..step.optimizers import PhaseOptimizer, prepare_optimizers, torch_optimizers
from ..step.splits import open_splits, training_loader
from ..task import Task, build_task

CPU, GIB = torch.device("cpu"), 2**30
LEFT_OUT = "the CUDA context, NCCL's buffers, fragmentation, evaluation, and batches longer than the first"


class Sketch(NamedTuple):
    """A task without weights, and one of its micro-batches."""

    task: Task
    inputs: Any
    examples: int  # in it
    accumulates: bool
    layout: Layout

    def mesh(self) -> Any:
        """Needs a process group."""
        return make_mesh(CPU, self.layout) if self.layout.fsdp else None

    def place(self, mesh: Any, half: torch.dtype | None) -> None:
        if self.layout.activation_checkpointing:
            checkpoint_activations(self.task)
        if mesh:
            shard(self.task, mesh, self.layout, half)


def plan_run(config: Config, processes: int = 1, card_gib: float = 80) -> dict[str, Any]:
    """Returns the memory that each of so many processes would need, and prints what to change if it does not fit."""
    try:
        plan = _measure(config, processes)
    except (RuntimeError, NotImplementedError) as error:
        problem = f"the task needs the values of its tensors, which a plan has not: {error!r}"
        raise UserError(problem) from None
    say("\n".join(_advice(plan, config, card_gib)))
    return plan


def sketch_task(config: Config, processes: int) -> Sketch:
    layout, share = read_layout(config.distributed, processes), math.ceil(config.train.batch_size / processes)
    examples = min(share, config.train.micro_batch_limit or share)
    with without_weights():
        task = build_task(config)
    begin_training(task)
    train = config.train.model_copy(update={"batch_size": examples, "epochs": None})
    dataset = open_splits(task, ["train"], config.seed).datasets["train"]
    loader, _ = training_loader(task, dataset, train, config.data, config.seed, CPU)
    return Sketch(
        task, next(loader.load(CPU)).parts[0].data, examples, examples < share or bool(train.micro_batch_tokens), layout
    )


def _measure(config: Config, processes: int) -> dict[str, Any]:
    import torch.distributed._tools.fake_collectives  # without it, torch 2.10 cannot gather such tensors
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    sketch, dtype = sketch_task(config, processes), DTYPES.get(config.train.precision) or default_dtype()
    task, half = sketch.task, None if dtype == torch.float32 else dtype
    dist.init_process_group("fake", rank=0, world_size=processes, store=FakeStore())
    mesh = sketch.mesh()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        _make_fake(task)
        sketch.place(mesh, half)
        optimizers = prepare_optimizers(task)
        task.before_step(1.0)  # by when ramps and unfreezing have reached their most
        inputs = map_leaves(torch.Tensor, mode.from_tensor, sketch.inputs)
        peaks, gradients = zip(*(_run_phase(sketch, inputs, optimizer, half) for optimizer in optimizers), strict=True)

    states = [optimizer.state for optimizer in torch_optimizers(optimizers)]
    saved = [tensor for _, tensor in saved_tensors(task)]
    averages = [tensor.float() for tensor in saved if isinstance(tensor, nn.Parameter) and config.ema.decay is not None]
    weights = _size([*task.parameters(), *task.buffers()])
    parts = {"weights": weights, "gradients": max(gradients), "optimizer": _size(states), "ema": _size(averages)}
    if processes > 1 and not sketch.layout.fsdp and wants_overlap(config.distributed.overlap, task):
        parts["overlap"] = sum(gradients)  # DDP's buckets, which each phase keeps
    parts["activations"] = max(0, max(peaks) - weights)
    return {
        "params": get_param_count(task),
        "processes": processes,
        "fsdp": sketch.layout.fsdp,
        "precision": next(name for name in DTYPES if DTYPES[name] == dtype),
        "micro_batch_size": sketch.examples,
        "peak_gib": sum(parts.values()) / GIB,
        "parts": {name: size / GIB for name, size in parts.items()},
        "checkpoint_gib": _size([saved, states, averages], whole=True) / GIB,
    }


def _make_fake(task: Task) -> None:
    fakes = {tensor: torch.empty_like(tensor, device="cpu") for tensor in [*task.parameters(), *task.buffers()]}
    fakes |= {weight: nn.Parameter(fakes[weight], weight.requires_grad) for weight in task.parameters()}
    for module in task.modules():
        own = [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]
        for name, tensor in own:
            setattr(module, name, fakes[tensor])


def _run_phase(sketch: Sketch, inputs: Any, optimizer: PhaseOptimizer, half: torch.dtype | None) -> tuple[int, int]:
    """Returns the bytes at the peak without the gradients, and those of the gradients."""
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.distributed._tools.mem_tracker import MemTracker

    task = sketch.task
    task.zero_grad()
    frozen = optimizer.freeze_other_phases()

    def run_pass() -> None:
        with torch.autocast("cpu", half, enabled=half is not None):
            loss = (task(inputs, optimizer.phase) if optimizer.phase else task(inputs)).get("loss", {})
        if terms := [loss] if isinstance(loss, Mean) else list(loss.values()):
            torch.autograd.backward([term.total for term in terms])

    tracker: Any = FSDPMemTracker(task) if sketch.layout.fsdp else MemTracker()
    if not sketch.layout.fsdp:
        if sketch.accumulates:  # so that the gradients are there, as for a later micro-batch
            run_pass()
        tracker.track_external(task)
    with warnings.catch_warnings(), tracker:
        warnings.filterwarnings("ignore", "The module hierarchy")  # the sizes by module are not used
        run_pass()
    for parameter in frozen:
        parameter.requires_grad_(True)
    peak = {getattr(kind, "value", kind): size for kind, size in tracker.get_tracker_snapshot("peak")[CPU].items()}
    gradients = _size([parameter.grad for parameter in task.parameters()])
    # Gradients grow while activations are freed, except when earlier micro-batches have left them whole.
    gradients_at_peak = peak.get("Sharded Grad", peak.get("Gradient", 0)) if sketch.accumulates else gradients
    optimizer.step()
    return peak["Total"] - gradients_at_peak, gradients


def _size(value: object, whole: bool = False) -> int:
    tensors = {id(tensor): tensor for tensor in tensors_in(value)}.values()
    return sum(tensor.numel() * tensor.element_size() for tensor in (tensors if whole else map(local_part, tensors)))


def _advice(plan: dict[str, Any], config: Config, card_gib: float) -> list[str]:
    parts, room = plan["parts"], 0.9 * card_gib
    lines = [f"{plan['peak_gib']:.1f} GiB on each device in {plan['precision']}, which leaves out {LEFT_OUT}."]
    if plan["peak_gib"] <= room:
        return [*lines, f"It fits a card of {card_gib:g} GiB with a tenth to spare."]
    state, replicas = plan["peak_gib"] - parts["activations"] - parts.get("overlap", 0), config.distributed.replicas
    whole_state = state * plan["processes"] / replicas if plan["fsdp"] else state
    needed = whole_state / max(room - parts["activations"], room / 2) * replicas
    changes = {
        f"distributed.fsdp=true, which divides {state:.1f} GiB by the processes": not plan["fsdp"],
        f"about {needed + 1:.0f} processes under FSDP": state > room / 2,
        f"ema.decay=null, which saves {parts['ema']:.1f} GiB": parts["ema"] > 0,
        f"distributed.overlap=false, which saves {parts.get('overlap', 0):.1f} GiB": "overlap" in parts,
        "train.precision=bf16": plan["precision"] == "fp32",
        "distributed.activation_checkpointing=true": not config.distributed.activation_checkpointing,
        f"train.micro_batch_size below {plan['micro_batch_size']}": plan["micro_batch_size"] > 1,
    }
    lines.append(f"It does not fit a card of {card_gib:g} GiB with a tenth to spare. These would help:")
    return lines + [f"  {change}" for change, helps in changes.items() if helps]
