"""FSDP 2: which modules are its units, in what precision they are gathered, and how to handle a sharded tensor."""

from collections import Counter
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..errors import UserError
from ..ranks import get_world_size
from .accelerator import Layout

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")
LARGE_LAYER = 1 << 22  # parameters


def is_sharded(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"  # importing it would slow every start


def is_fsdp(model: nn.Module) -> bool:
    return is_sharded(next(model.parameters()))


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def full_tensor(tensor: Any) -> Tensor:
    """Returns the whole of a tensor. Collective if it is sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_count(tensor: Any) -> int:
    return tensor.device_mesh.shape[-1] if is_sharded(tensor) else 1


def replica_count(tensor: Any) -> int:
    """Returns how many ranks hold the same part of a sharded tensor."""
    return tensor.device_mesh.size() // shard_count(tensor)


def is_sharded_by_rows(tensor: Any) -> bool:
    if not is_sharded(tensor) or any(placement.is_partial() for placement in tensor.placements):
        return False
    return tensor.placements[-1].is_shard(0)


def shard_rows(length: int, shard: int, shards: int) -> range:
    """Returns the rows that FSDP gives to a shard. The last shards may be short or empty."""
    most = (length + shards - 1) // shards
    return range(min(length, shard * most), min(length, (shard + 1) * most))


def sharded_like(like: Any, read_rows: Callable[[range], Tensor]) -> Tensor:
    """Returns a tensor that is sharded as `like` is. `read_rows` is asked for this rank's rows alone."""
    mesh = like.device_mesh
    part = read_rows(shard_rows(len(like), mesh.get_coordinate()[-1], mesh.shape[-1]))
    return type(like).from_local(part.to(like.device), mesh, like.placements, shape=like.shape, stride=like.stride())


def blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the layers of a deep model, which are the items of its outermost ModuleLists."""
    if isinstance(model, nn.ModuleList) and not any(isinstance(item, nn.ModuleList) for item in model):
        return [item for item in model if next(item.parameters(), None) is not None]
    return [block for child in model.children() for block in blocks(child)]


def make_mesh(device: torch.device, layout: Layout) -> "DeviceMesh":
    """Returns the ranks as one row of shards, or under HSDP as a row for each replica. Collective."""
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    if layout.replicas == 1:
        return init_device_mesh(device.type, (get_world_size(),))
    ranks = torch.arange(get_world_size()).view(layout.replicas, -1)  # neighbours, as on one machine, share a copy
    timeout = timedelta(seconds=layout.timeout)  # which the groups of `init_device_mesh` would not have
    groups = [dist.new_subgroups_by_enumeration(lines.tolist(), timeout)[0] for lines in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=("replicate", "shard"))


def shard(
    task: nn.Module,
    mesh: "DeviceMesh",
    layout: Layout,
    half: torch.dtype | None = None,
    fill: Callable[[Iterable[Tensor]], None] = lambda parameters: None,
) -> None:
    """Shards a task in place. With `half`, weights are gathered in that type. `fill` gives a unit its values."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for name, parameter in task.named_parameters():
        if parameter.ndim == 0:
            raise UserError(f"FSDP cannot shard {name}, which has no dimension: give it the shape (1,)")
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()

    in_fp32 = {module for module in task.modules() if half and _needs_fp32_weights(module, mesh.device_type)}
    uses = _parameter_uses(task)
    units = {
        module
        for module in {task, *in_fp32, *_choose_units(task, layout)}
        if all(count == uses[key] for key, count in _parameter_uses(module).items())  # no weight is tied to outside it
    }
    reduce_dtype = layout.reduce_dtype if half or layout.reduce_dtype != torch.float32 else None
    for module in filter(units.__contains__, reversed(list(task.modules()))):  # inner ones first
        gather_dtype = torch.float32 if module in in_fp32 else half
        policy = MixedPrecisionPolicy(gather_dtype, reduce_dtype, cast_forward_inputs=False)
        fill(parameter for parameter in module.parameters() if not is_sharded(parameter))
        reshards = layout.reshard_after_forward or module is task
        root: Any = fully_shard(module, mesh=mesh, reshard_after_forward=reshards, mp_policy=policy)

    if layout.find_unused_parameters:
        if not hasattr(root, "set_reduce_scatter_unused_params"):
            raise UserError("under FSDP, distributed.find_unused_parameters needs torch 2.13")
        root.set_reduce_scatter_unused_params(True)
    evaluate: Any = task.evaluate
    vars(task)["evaluate"] = lambda *args, **kwargs: _call_as_forward(task, lambda: evaluate(*args, **kwargs))
    vars(task)["__reshards_after_forward"] = layout.reshard_after_forward
    _hide_inputs_from_fsdp(task)
    if reduce_dtype:
        _begin_with_all_trainable(task)
    for module in task.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_forward_pre_hook(_require_whole_weights)


def reshard(task: nn.Module) -> None:
    """Frees the whole weights that a forward pass without a backward pass may have left."""
    for unit in _units_of(task):
        unit.reshard()


def call_with_whole_weights(task: nn.Module, function: Callable[[], T], unused: set[int]) -> T:
    """Calls a function that may use the model as often as it likes, with no collective of its own. Collective.

    `unused` has the ids of parameters that can stay sharded.
    """
    if not (units := _units_of(task)):
        return function()
    root, was_in_forward = units[0], not all(map(is_sharded, task.parameters()))  # as `evaluate` is

    def gathered() -> T:
        for unit in units:
            if not unused.issuperset(map(id, unit.parameters())):
                unit.unshard()
        return function()

    root.set_reshard_after_forward(False)
    try:
        return _call_as_forward(task, gathered)
    finally:
        root.set_reshard_after_forward(vars(task)["__reshards_after_forward"])
        root.set_reshard_after_forward(True, recurse=False)
        reshard(task)
        _forget_order_of_calls(root)
        if was_in_forward:
            root.unshard()


def _forget_order_of_calls(root: Any) -> None:
    """The next backward pass would prefetch the unit that was called last, which may differ between the ranks."""
    root._get_fsdp_state()._comm_ctx.post_forward_order.clear()  # FSDP has no public way before torch 2.13


def _call_as_forward(task: nn.Module, function: Callable[[], T]) -> T:
    """On CUDA, FSDP moves a call's arguments to the device, and before torch 2.13 it fails without any."""
    from torch.distributed.fsdp import register_fsdp_forward_method

    vars(task)["__call"] = lambda _: function()
    register_fsdp_forward_method(task, "__call")
    return vars(task).pop("__call")(None)


def _units_of(task: nn.Module) -> list[Any]:
    return [module for module in task.modules() if hasattr(module, "reshard")] if hasattr(task, "reshard") else []


def _choose_units(task: nn.Module, layout: Layout) -> list[nn.Module]:
    """Returns the modules to gather one at a time. What is in none of them is gathered with the task."""
    if layout.wrap_policy == "NO_WRAP":
        return []
    if layout.wrap_policy == "SIZE_BASED_WRAP":
        with_forward = [module for module in task.modules() if type(module).forward is not nn.Module.forward]
        return [module for module in with_forward if _size(module) > layout.wrap_size]
    if layout.wrap_classes:
        if missing := set(layout.wrap_classes) - {type(module).__name__ for module in task.modules()}:
            raise UserError(f"fsdp_transformer_layer_cls_to_wrap: the model has no {', '.join(sorted(missing))}")
        return [module for module in task.modules() if type(module).__name__ in layout.wrap_classes]
    ends = []  # models from the Hub name these, and call them as modules
    hub_models: list[Any] = [module for module in task.modules() if hasattr(module, "get_output_embeddings")]
    for model in hub_models:
        if model.get_output_embeddings() is not None:
            ends += [model.get_input_embeddings(), model.get_output_embeddings()]
    return blocks(task) + [layer for layer in ends if _size(layer) >= LARGE_LAYER]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _needs_fp32_weights(module: nn.Module, device_type: str) -> bool:
    """A norm with running statistics does everywhere. For the others, CUDA's autocast casts the weights itself."""
    has_statistics = hasattr(module, "running_mean")
    return has_statistics or (device_type != "cuda" and isinstance(module, nn.LayerNorm | nn.GroupNorm))


def _parameter_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _hide_inputs_from_fsdp(task: nn.Module) -> None:
    """On CUDA, FSDP rebuilds a batch to move it, and cannot rebuild every container. Ours is on the device already."""
    task.register_forward_pre_hook(lambda _, inputs: (lambda: inputs,), prepend=True)
    task.register_forward_pre_hook(lambda _, hidden: hidden[0]())


def _begin_with_all_trainable(task: nn.Module) -> None:
    """FSDP takes a unit's gradient type from what is trainable in the first pass, so that pass is an empty one."""
    frozen = [weight for weight in task.parameters() if not weight.requires_grad and weight.dtype == torch.float32]
    for weight in frozen:
        weight.requires_grad_(True)
    with torch.no_grad():
        _call_as_forward(task, lambda: None)
    for weight in frozen:
        weight.requires_grad_(False)


def _require_whole_weights(module: nn.Module, _inputs: object) -> None:
    if any(map(is_sharded, module.parameters(recurse=False))):
        raise UserError(
            f"a {type(module).__name__} was called outside the task's forward and evaluate, such as from the "
            "training data or a step's hook. Under FSDP, call it there inside map_shares, or train without FSDP"
        )


def require_reduced_gradients(task: nn.Module) -> None:
    """Under HSDP a unit that sat out the last micro-batch keeps its earlier gradient where no optimizer sees it."""
    for unit in _units_of(task):
        group = unit._get_fsdp_state()._fsdp_param_group  # FSDP has no public way to ask
        if group and group._partial_reduce_output is not None:
            raise UserError(
                f"a {type(unit).__name__} ran in only some micro-batches of a step. "
                "With distributed.replicas, that needs distributed.find_unused_parameters=true"
            )
