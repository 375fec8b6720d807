"""`pretend_gpu.py SCRIPT ...` runs a script on a second device that computes on the CPU but keeps a GPU's rules.

It refuses an operation on tensors of both devices, float64, and adaptive pooling whose sizes do not divide (as Apple's
GPUs do). Each read by the host, for which a GPU would be waited for, is counted, and READS_FILE gets each step's count.
"""

import contextlib
import os
import runpy
import sys

import safetensors.torch
import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME, KEY, CPU = "pretend", "PrivateUse1", torch.device("cpu")
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten, reads = torch.ops.aten, []


class Backend(_DummyBackendModule):
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    manual_seed = staticmethod(torch.default_generator.manual_seed)
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    device = staticmethod(contextlib.nullcontext)


def is_ours(value):
    return torch.is_tensor(value) and value.device.type == NAME


def mapped(function, value):
    """Operators nest only lists and tuples, and torch's pytrees would take half of the time."""
    if isinstance(value, list | tuple):
        return type(value)([mapped(function, item) for item in value])
    return function(value)


def tensors_in(values):
    return [
        each
        for value in values
        for each in (value if isinstance(value, list | tuple) else [value])
        if torch.is_tensor(each)
    ]


def point_at(ours, plain):
    """Makes a tensor of the device a view of a CPU tensor's memory."""
    if plain.dtype == torch.float64:
        raise TypeError(f"{NAME} has no float64")
    memory = plain.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    alias.owner = memory
    geometry = plain.storage_offset(), plain.shape, plain.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(ON_CPU, ours, alias, *geometry)


def as_plain(ours):
    plain = torch.empty(0, dtype=ours.dtype)
    plain.set_(ours.untyped_storage().owner, ours.storage_offset(), ours.shape, ours.stride())
    return plain.conj() if ours.is_conj() else plain


def enforce(name, args, kwargs):
    if name == "copy_":
        reads.extend([name] * args[0].is_cpu)
        return
    takes_indices = name.strip("_").startswith("index") and name != "index_select"
    operands = [args[0], *args[2:]] if takes_indices else args
    if any(each.is_cpu and each.ndim for each in tensors_in([*operands, *kwargs.values()])):
        raise RuntimeError(f"{name} got tensors of both the CPU and {NAME}")
    if name == "_adaptive_avg_pool2d" and any(
        size % out for size, out in zip(args[0].shape[-2:], args[1], strict=True)
    ):
        raise RuntimeError("adaptive pooling needs sizes that divide")
    if name in ("_local_scalar_dense", "equal", "nonzero", "masked_select"):
        reads.append(name)


def compute(operator, *args, **kwargs):
    name = operator._schema.name.removeprefix("aten::")
    if operator.is_view or name == "_unsafe_view":
        return operator.redispatch(ON_CPU, *args, **kwargs)
    enforce(name, args, kwargs)
    tensors = tensors_in([*args, *kwargs.values()])
    twins = {id(each): (each, as_plain(each) if is_ours(each) else each) for each in tensors}

    def forth(value):
        return twins[id(value)][1] if torch.is_tensor(value) else CPU if isinstance(value, torch.device) else value

    plain_args, plain_kwargs = mapped(forth, args), {key: mapped(forth, value) for key, value in kwargs.items()}
    kinds = zip(args, operator._schema.arguments, strict=False)
    has_wrapped_number = any(not torch.is_tensor(value) and str(formal.type) == "Tensor" for value, formal in kinds)
    result = (operator.overloadpacket if has_wrapped_number else operator)(*plain_args, **plain_kwargs)

    given = {id(twin): each for each, twin in twins.values()}
    for each, twin in twins.values():
        if each is not twin and (each.shape != twin.shape or each.stride() != twin.stride()):  # it was resized
            point_at(each, twin)

    def back(plain):
        if not torch.is_tensor(plain) or id(plain) in given:
            return given.get(id(plain), plain)
        return point_at(torch._C._acc.create_empty_tensor((0,), plain.dtype), plain)

    return mapped(back, result) if operator._schema.returns else None


def count_reads_of_each_step():
    from accelerate_template.run.run import Run

    batches = Run.batches

    def counted(run):
        for batch in batches(run):
            yield batch
            with open(os.environ["READS_FILE"], "a") as file:
                print(len(reads), file=file)
            reads.clear()

    Run.batches = counted


_setup_privateuseone_for_python_backend(NAME, Backend())
torch.__future__.set_swap_module_params_on_conversion(True)  # or `.to` would untie weights, as it does not for a GPU
torch.autograd.set_multithreading_enabled(False)
libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
libraries[0].fallback(compute, KEY)
for name in ("copy_", "convolution", "convolution_backward", "native_group_norm", "native_layer_norm"):
    operator = getattr(aten, name).default  # these would look for a vendor's kernel
    libraries[1].impl(operator, lambda *args, operator=operator, **kwargs: compute(operator, *args, **kwargs), KEY)

# peft reads an adapter onto the device, and safetensors knows only real ones.
safetensors.torch.safe_open = lambda *args, device, **kwargs: safetensors.safe_open(*args, **kwargs)

os.environ.update(ACCELERATE_TORCH_DEVICE=f"{NAME}:0", ACCELERATE_USE_CPU="false")
sys.path.insert(0, os.getcwd())
if "READS_FILE" in os.environ:
    count_reads_of_each_step()
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
