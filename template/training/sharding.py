"""FSDP 2: which modules are its units, and in what precision they are gathered."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..utils import UserError, get_param_count, get_world_size
from ..utils.shards import is_sharded
from .launcher import Layout

NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm)  # whose kernels want their weights in fp32
LARGE_LAYER = 1 << 22  # parameters


def is_fsdp(task: nn.Module) -> bool:
    return is_sharded(next(task.parameters()))


def blocks(task: nn.Module) -> list[nn.Module]:
    """The layers of a deep model, which are the items of its outermost ModuleLists."""
    if isinstance(task, nn.ModuleList) and not any(isinstance(item, nn.ModuleList) for item in task):
        return [item for item in task if next(item.parameters(), None) is not None]
    return [block for child in task.children() for block in blocks(child)]


def units(task: nn.Module, layout: Layout) -> list[nn.Module]:
    """The modules that are gathered one at a time. What is in none of them is gathered with the task."""
    if layout.wrap_policy == "NO_WRAP":
        return []
    if layout.wrap_policy == "SIZE_BASED_WRAP":
        callable_modules = [each for each in task.modules() if type(each).forward is not nn.Module.forward]
        return [each for each in callable_modules if each is not task and get_param_count(each) > layout.wrap_size]
    if layout.wrap_classes:
        if missing := set(layout.wrap_classes) - {type(each).__name__ for each in task.modules()}:
            raise UserError(f"fsdp_transformer_layer_cls_to_wrap: the model has no {', '.join(sorted(missing))}")
        return [each for each in task.modules() if type(each).__name__ in layout.wrap_classes]
    ends = []  # models from the Hub name these, and call them as modules
    models: list[Any] = [each for each in task.modules() if hasattr(each, "get_output_embeddings")]
    for model in models:
        if model.get_output_embeddings() is not None:
            ends += [model.get_input_embeddings(), model.get_output_embeddings()]
    return blocks(task) + [each for each in ends if get_param_count(each) >= LARGE_LAYER]


def make_mesh(device: torch.device, replicas: int) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    if replicas == 1:
        return init_device_mesh(device.type, (get_world_size(),))
    shape = (replicas, get_world_size() // replicas)  # neighbouring ranks, as on one machine, share a copy
    return init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))


def shard(
    task: nn.Module,
    mesh: Any,
    layout: Layout,
    precision: torch.dtype | None = None,
    fill: Callable[[Iterable[Tensor]], None] = lambda parameters: None,
) -> None:
    """With `precision`, weights are gathered in that, and kept and reduced in fp32. `fill` gives a unit its values."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    for name, parameter in task.named_parameters():
        if parameter.ndim == 0:
            raise UserError(f"FSDP cannot shard {name}, which has no dimension: give it the shape (1,)")
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()

    chosen = {*units(task, layout), *(each for each in task.modules() if precision and isinstance(each, NORMS)), task}
    uses = _uses(task)
    untied = {each for each in chosen if all(count == uses[key] for key, count in _uses(each).items())}
    for module in filter(untied.__contains__, reversed(list(task.modules()))):  # inner ones first
        dtype = torch.float32 if precision and isinstance(module, NORMS) else precision
        policy = MixedPrecisionPolicy(dtype, precision and torch.float32, cast_forward_inputs=False)
        fill(each for each in module.parameters() if not is_sharded(each))
        reshards = layout.reshards or module is task
        root: Any = fully_shard(module, mesh=mesh, reshard_after_forward=reshards, mp_policy=policy)
    if layout.has_unused:
        root.set_reduce_scatter_unused_params(True)
    register_fsdp_forward_method(task, "evaluate")
    if precision:
        _begin_with_all_trainable(task)
    for module in task.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_forward_pre_hook(_require_whole_weights)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))


def reshard(task: nn.Module) -> None:
    """Without fsdp_reshard_after_forward, a forward pass that has no backward pass leaves the weights whole."""
    for module in task.modules() if hasattr(task, "reshard") else ():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


def _begin_with_all_trainable(task: nn.Module) -> None:
    """FSDP takes a unit's gradient type from what is trainable in the first pass, so that pass is an empty one."""
    from torch.distributed.fsdp import register_fsdp_forward_method

    frozen = [each for each in task.parameters() if not each.requires_grad and each.dtype == torch.float32]
    for parameter in frozen:
        parameter.requires_grad_(True)
    vars(task)["empty_pass"] = lambda: None
    register_fsdp_forward_method(task, "empty_pass")
    with torch.no_grad():
        vars(task).pop("empty_pass")()
    for parameter in frozen:
        parameter.requires_grad_(False)


def _require_whole_weights(module: nn.Module, _: Any) -> None:
    if any(map(is_sharded, module.parameters(recurse=False))):
        raise UserError(
            f"a {type(module).__name__} was called outside the task's forward and evaluate, such as from the "
            "training data or a step's hook. Under FSDP its weights are whole only in those two: train without FSDP"
        )
