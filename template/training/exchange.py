"""The one collective of a step, and its one read from the device."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..utils import RunError, get_world_size, is_distributed
from ..utils.gradients import local_gradients, total_norm
from ..utils.processes import from_each_process, sum_over_processes, to_host
from .replicas import sum_gradients
from .results import Sums, add_to

MODULUS = 4093  # checksums this small add up exactly in float32


class Exchange:
    def __init__(self, device: torch.device, replicas: int | None) -> None:
        """`replicas` is None without FSDP."""
        self.device, self.replicas = device, replicas
        self.names: list[str] = []  # of the metrics that all processes know of

    def __call__(
        self, parameters: list[Tensor], sums: Sums, news: Sequence[float], checksums: dict[str, int]
    ) -> tuple[Sums, float, list[float]]:
        """Sums the gradients. Returns the sums of the metrics, the gradient's norm, and the sums of `news`."""
        if not is_distributed():
            gradients = local_gradients(parameters)
            read = iter(to_host([*_flat(sums, sums), *(torch._foreach_norm(gradients) if gradients else [])]))
            return _paired(sums, read), math.hypot(*read), list(news)

        own = [*news, *(checksum % MODULUS for checksum in checksums.values()), bool(sums.keys() - self.names)]
        own += [name in sums for name in self.names] + _flat(self.names, sums)
        if self.replicas:  # FSDP has summed the gradients, and each process has a part of them
            *numbers, squares = sum_over_processes([*own, total_norm(local_gradients(parameters)).square()])
            norm = math.sqrt(squares / self.replicas)
        else:
            numbers, norm = sum_gradients(parameters, own, self.device)

        summed = iter(numbers)
        agreed = [next(summed) for _ in news]
        for fault, checksum in checksums.items():
            if next(summed) != checksum % MODULUS * get_world_size():
                raise RunError(f"the processes {fault}, but these must be the same on all")
        if next(summed):
            return self._learn_names(sums), norm, agreed
        present = [name for name in self.names if next(summed)]
        pairs = _paired(self.names, summed)
        return {name: pairs[name] for name in present}, norm, agreed

    def _learn_names(self, own: Sums) -> Sums:
        """The slow way, for the step in which a metric first shows, perhaps on only some processes."""
        sums: Sums = {}
        for theirs in from_each_process(_paired(own, iter(to_host(_flat(own, own))))):
            for name, pair in theirs.items():
                add_to(sums, name, *pair)
        self.names += [name for name in sums if name not in self.names]
        return sums


def _flat(names: Iterable[str], sums: Sums) -> list[Any]:
    return [number for name in names for number in sums.get(name, (0, 0))]


def _paired(names: Iterable[str], numbers: Iterator[float]) -> Sums:
    return {name: (next(numbers), next(numbers)) for name in names}
