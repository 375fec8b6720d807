"""Says what a run would need on each device, from its config alone: plan.py --processes 32 distributed.fsdp=true

It runs one step on tensors that have no values, so it needs no GPU and no weights. JSON goes to standard output.
"""

import sys
import warnings
from contextlib import redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves, tree_map_only

from template.api import Config, build_optimizers, load_config, sketch_task
from template.task import Mean
from template.utils import Parser, UserError, default_dtype, get_param_count, run_script, say, strict_json
from template.utils.weights import saved_tensors

GIB = 2**30
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
LEFT_OUT = "the CUDA context, NCCL's buffers, fragmentation, evaluation, and batches longer than the first"


def size(tensors: Any, whole: bool = False) -> int:
    found = {id(each): each for each in tree_leaves(tensors) if torch.is_tensor(each)}.values()
    parts = [each if whole or not hasattr(each, "to_local") else each.to_local() for each in found]
    return sum(each.numel() * each.element_size() for each in parts)


def plan(config: Config, processes: int) -> dict[str, Any]:
    sketch, dtype = sketch_task(config, processes), PRECISIONS.get(config.train.precision) or default_dtype()
    task, half = sketch.task, None if dtype == torch.float32 else dtype
    dist.init_process_group("fake", rank=0, world_size=processes, store=FakeStore())
    warnings.filterwarnings("ignore", "The module hierarchy")  # the sizes by module are not used
    mesh = sketch.mesh()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes: dict[Any, Any] = {
            each: torch.empty_like(each, device="cpu") for each in [*task.parameters(), *task.buffers()]
        }
        fakes |= {each: torch.nn.Parameter(fakes[each], each.requires_grad) for each in task.parameters()}
        for module in task.modules():
            for held in (module._parameters, module._buffers):
                held.update({name: fakes[each] for name, each in held.items() if each is not None})
        sketch.place(mesh, half)
        optimizers = build_optimizers(task)
        task.before_step(1.0)  # by when ramps and unfreezing have reached their most
        passing = gradients = 0
        for phase, optimizer in optimizers.items():
            task.zero_grad()
            tracker: Any = FSDPMemTracker(task) if sketch.layout.fsdp else MemTracker()
            if not sketch.layout.fsdp:
                tracker.track_external(task)
            with optimizer.alone(), tracker:
                inputs = tree_map_only(torch.Tensor, mode.from_tensor, sketch.inputs)
                with torch.autocast("cpu", half, enabled=half is not None):
                    loss = (task(inputs, phase) if phase else task(inputs)).get("loss", {})
                if terms := [loss] if isinstance(loss, Mean) else list(loss.values()):
                    torch.autograd.backward([term.total for term in terms])
            peak = {
                getattr(kind, "value", kind): n for kind, n in tracker.get_tracker_snapshot("peak")[task.device].items()
            }
            own = size([each.grad for each in task.parameters()])
            # Gradients grow while activations are freed, except when earlier micro-batches have left them whole.
            so_far = peak.get("Sharded Grad", peak.get("Gradient", 0)) if sketch.accumulates else own
            passing, gradients = max(passing, peak["Total"] - so_far), max(gradients, own)
            for each in optimizer.optimizers:
                each.step()
    weights, states = (
        [*task.parameters(), *task.buffers()],
        [o.state for g in optimizers.values() for o in g.optimizers],
    )
    saved = [each for _, each in saved_tensors(task)]
    averages = [each.float() for each in saved if isinstance(each, torch.nn.Parameter) and config.ema.decay is not None]
    parts = {"weights": size(weights), "gradients": gradients, "optimizer": size(states), "ema": size(averages)}
    parts["activations"] = max(0, passing - parts["weights"])
    return {
        "params": get_param_count(task),
        "processes": processes,
        "fsdp": sketch.layout.fsdp,
        "precision": next(name for name, each in PRECISIONS.items() if each == dtype),
        "micro_batch_size": sketch.examples,
        "peak_gib": sum(parts.values()) / GIB,
        "parts": {name: each / GIB for name, each in parts.items()},
        "checkpoint_gib": size([saved, states, averages], whole=True) / GIB,
    }


def advice(found: dict[str, Any], config: Config, card: float) -> list[str]:
    parts, room = found["parts"], 0.9 * card
    state = found["peak_gib"] - parts["activations"]
    lines = [f"{found['peak_gib']:.1f} GiB on each device in {found['precision']}, which leaves out {LEFT_OUT}."]
    if found["peak_gib"] <= room:
        return [*lines, f"It fits a card of {card:g} GiB with a tenth to spare."]
    shards = found["processes"] / config.distributed.replicas if found["fsdp"] else 1
    needed = state * shards / max(room - parts["activations"], room / 2) * config.distributed.replicas
    changes = {
        f"distributed.fsdp=true, which divides {state:.1f} GiB by the processes": not found["fsdp"],
        f"about {needed + 1:.0f} processes under FSDP": state > room / 2,
        f"ema.decay=null, which saves {parts['ema']:.1f} GiB": parts["ema"] > 0,
        "train.precision=bf16": found["precision"] == "fp32",
        "distributed.activation_checkpointing=true": not config.distributed.activation_checkpointing,
        f"train.micro_batch_size below {found['micro_batch_size']}": found["micro_batch_size"] > 1,
    }
    lines.append(f"It does not fit a card of {card:g} GiB with a tenth to spare. These would help:")
    return lines + [f"  {change}" for change, helps in changes.items() if helps]


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1, metavar="N")
    parser.add_argument("--card-gib", type=float, default=80, metavar="GIB", help="the memory of one device")
    parser.add_config_files()
    parser.add_overrides("as for train.py")
    args = parser.parse_intermixed_args()
    if args.processes < 1 or args.card_gib <= 0:
        parser.error("--processes and --card-gib must be positive")
    with redirect_stdout(sys.stderr):
        config = load_config(args.config, args.overrides)
        try:
            found = plan(config, args.processes)
        except (RuntimeError, NotImplementedError) as error:
            raise UserError(f"the task needs the values of its tensors, which a plan has not: {error!r}") from error
        say("\n".join(advice(found, config, args.card_gib)))
    say(strict_json(found))


if __name__ == "__main__":
    run_script(main)
