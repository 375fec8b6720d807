"""Keeps the ranks' copies of a model equal: broadcasts its buffers, and warns if its parameters drift apart."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..console import warn
from ..distributed.fsdp import is_sharded
from ..distributed.group import all_gather_object, broadcast_tensors
from ..ranks import is_distributed
from .modules import list_tensors, put_back

NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@torch.no_grad()
def warn_of_drift(model: nn.Module) -> bool:
    """Warns if the ranks' copies of a parameter differ, as when `forward` changes it from its examples. Collective."""
    copies = {
        name: weight for name, weight in model.named_parameters() if weight.requires_grad and not is_sharded(weight)
    }
    if not (copies and is_distributed()):
        return False
    norms = torch.tensor(all_gather_object([weight.norm().item() for weight in copies.values()]))
    differs = ~norms.isclose(norms[0], equal_nan=True).all(0)
    if names := list(itertools.compress(copies, differs)):
        warn(
            f"the processes have different values in the parameter {names[0]}, so their number matters, and a "
            "resume is not exact. If forward changes it, as by max_norm, do so from the whole batch, with `gather`."
        )
    return bool(names)


class Buffers:
    """The buffers that checkpoints hold. After each pass all ranks have those of rank 0, so that any rank can save."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._is_saved: dict[str, bool] = {}
        self._backup: dict[str, Tensor] = {}
        self._broadcasts, self._has_warned = 0, False

    def current(self) -> dict[str, Tensor]:
        if not list_tensors(self.model, "buffers"):
            return {}
        buffers = dict(self.model.named_buffers())
        if buffers.keys() - self._is_saved.keys():
            saved = self.model.state_dict()
            self._is_saved = {name: name in saved and buffers[name].layout == torch.strided for name in buffers}
        return {name: buffer for name, buffer in buffers.items() if self._is_saved[name]}

    def broadcast(self) -> None:
        """Gives every rank the buffers of rank 0. Collective."""
        if is_distributed() and (buffers := self.current()):
            self._broadcasts += 1
            is_checked = self._broadcasts.bit_count() == 1 and not self._has_warned  # ever more rarely, as it is slow
            own = {name: buffer.clone() for name, buffer in buffers.items() if is_checked}
            broadcast_tensors(list(buffers.values()))
            if is_checked:
                self._warn_of_lost_values(own, buffers)

    def back_up(self) -> None:
        self._backup = self._copies()

    def roll_back(self) -> None:
        put_back(self.model, self._backup)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        before = self._copies()
        yield
        put_back(self.model, before)

    def size(self) -> int:
        return sum(buffer.numel() for buffer in self.current().values()) if self._is_saved else 0

    def _copies(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self.current().items()}

    def _warn_of_lost_values(self, own: dict[str, Tensor], shared: dict[str, Tensor]) -> None:
        lost_here = [name for name in own if not own[name].allclose(shared[name], rtol=0, atol=0, equal_nan=True)]
        lost = set(itertools.chain(*all_gather_object(lost_here)))
        if names := sorted(name for name in lost if not name.endswith(NORM_STATISTICS)):
            self._has_warned = True
            warn(
                f"the processes have different values in the buffer {', '.join(names)}, and the main one's replace "
                "the others' at each step. To update a buffer from the whole batch, use `gather`."
            )
