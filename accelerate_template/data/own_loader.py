"""`Batches`: another library's loader, of which each process has its own."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..console import note, warn
from ..distributed.group import all_gather_object
from ..errors import UserError
from ..ranks import get_world_size
from .batch import Batch, MicroBatch
from .datasets import checksum, leaves_of
from .loader import Loader, LoaderSettings, Start
from .seeds import Seed, derive_seed, reseed
from .workers import shielding_workers

END = object()
CHECKED = 8  # items, by which an epoch is known


class Batches:
    """A loader that is already split among the processes. Each item is a micro-batch, and a step takes `per_step`."""

    def __init__(self, loader: Iterable[Any], per_step: int = 1) -> None:
        if not isinstance(loader, Iterable):
            raise UserError(f"Batches takes something to iterate over, not a {type(loader).__name__}")
        if not (isinstance(per_step, int) and per_step >= 1):
            raise UserError(f"Batches needs a whole number from 1 as per_step, not {per_step!r}")
        self.loader, self.per_step = loader, per_step


class Epoch(NamedTuple):
    number: int = 0
    start: int = 0  # the items before it
    checksum: int = 0  # of its first items


class OwnLoader(Loader):
    """A resume reads its epoch again. If that begins otherwise than it did, it reads the earlier ones too."""

    def __init__(
        self, dataset: Batches, settings: LoaderSettings, reopen: Callable[[], Batches], may_change: bool
    ) -> None:
        size = dataset.per_step * get_world_size()
        super().__init__(dataset, settings._replace(batch_size=size, micro_batch_size=1, workers=0), None)
        self.reopen, self.may_change = reopen, may_change
        self.taken = 0  # items, on each rank
        self.epochs = [Epoch()] * self.world_size  # by rank, the latest that this one knows of
        self.first_epoch = 0  # on this number of processes
        self._is_spent = self._is_checked = self._is_as_saved = False

    @property
    def may_be_uneven(self) -> bool:
        return self.settings.split != "train"

    def _batches(self, start: Start, pin: bool) -> Iterator[Batch]:
        is_training, per_step = self.settings.split == "train", self.dataset.per_step
        items = self._from(self.epochs[self.rank], self.taken) if is_training else self._once()
        while True:
            some = list(itertools.islice(items, per_step))
            if not self._is_checked:
                self._require_split(some[0][1] if some else None)
            if not some:
                return
            parts = [MicroBatch(item, False, None, self.rank * per_step + turn) for turn, (_, item) in enumerate(some)]
            yield Batch(parts, self.settings.batch_size, marks=some[-1][0])

    def _require_split(self, item: object) -> None:
        self._is_checked, checksums = True, all_gather_object(_checksum_of(item))
        if len(checksums) > 1 and len(set(checksums)) == 1 and checksums[0]:
            raise UserError(
                f"the {self.settings.split} loader gives all processes the same batches. Batches needs one that is "
                "split, as by a DistributedSampler. Or return its dataset, which the loop splits"
            )

    def _epoch(self, number: int) -> Iterator[Any]:
        if self._is_spent:
            self.dataset = self.reopen()
        loader = self.dataset.loader
        self._is_spent = isinstance(loader, Iterator)  # a generator can be read only once
        for owner in (loader, *(getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset"))):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(number)  # type: ignore[union-attr]
        seed = derive_seed(self.settings.seed, Seed.FEED, self.settings.split, number)
        reseed(seed)
        with shielding_workers():
            items = iter(loader)
        for count in itertools.count():
            reseed(derive_seed(seed, count))
            if (item := next(items, END)) is END:
                return
            yield item

    def _once(self) -> Iterator[tuple[Epoch, Any]]:
        return ((Epoch(), item) for item in self._epoch(0))

    def _endless(self, epoch: Epoch) -> Iterator[tuple[Epoch, Any]]:
        """Gives each item with the last epoch whose checksum is whole."""
        known = epoch
        while True:
            count, checksums = 0, []
            for count, item in enumerate(self._epoch(epoch.number), 1):
                if count <= CHECKED:
                    checksums.append(_checksum_of(item))
                if count == CHECKED:
                    known = self._note(epoch, checksums)
                yield known, item
            if not count:
                raise UserError(f"the training loader is empty on rank {self.rank}")
            known, epoch = self._note(epoch, checksums), Epoch(epoch.number + 1, epoch.start + count)

    def _note(self, epoch: Epoch, checksums: list[int]) -> Epoch:
        epoch = epoch._replace(checksum=checksum(checksums) if any(checksums) else 0)
        self._is_as_saved |= bool(epoch.checksum) and epoch == self.epochs[self.rank]
        return epoch

    def _from(self, epoch: Epoch, taken: int) -> Iterator[tuple[Epoch, Any]]:
        items = _skipped(self._endless(epoch), taken - epoch.start)
        if epoch.start and not self._is_as_saved:
            note("the loader's order may depend on its earlier epochs, so those are read again")
            self._is_spent = True
            items = _skipped(self._endless(Epoch(self.first_epoch)), taken)
        if epoch.checksum and not self._is_as_saved:
            warn("the loader gives other batches than before, so this resume is not exact. Give it a seed")
        return items

    def describe(self) -> dict[str, str]:
        return {"batch": f"{self.dataset.per_step} of the loader's from each process"}

    def advance(self, batch: Batch) -> None:
        self.taken, self.epochs[self.rank] = self.taken + len(batch.parts), batch.marks

    def share_positions(self) -> None:
        self.epochs = all_gather_object(self.epochs[self.rank])

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "taken": self.taken,
            "first_epoch": self.first_epoch,
            "epochs": list(map(list, self.epochs)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        epochs = [Epoch(*epoch) for epoch in state.get("epochs", self.epochs)]
        if len(epochs) == self.world_size:
            self.taken, self.first_epoch, self.epochs = state.get("taken", 0), state.get("first_epoch", 0), epochs
        elif self.may_change:
            self.first_epoch = 2 + max(epoch.number for epoch in epochs)  # the one after a known one may have begun
            self.epochs = [Epoch(self.first_epoch)] * self.world_size
        else:
            raise UserError(
                f"the run's Batches were split among {len(epochs)} processes, so {self.world_size} would train on "
                "others. To go on with a new epoch, add run.allow_changes=true"
            )


def _skipped(items: Iterator[Any], count: int) -> Iterator[Any]:
    next(itertools.islice(items, count, count), None)
    return items


def _checksum_of(item: object) -> int:
    """Also looks into objects, such as a batch of graphs. It is 0 if it finds nothing that it knows."""
    leaves = list(leaves_of(item))
    for _ in range(3):
        leaves = [leaf for each in leaves for leaf in leaves_of(_attributes(each))]
    return checksum(leaves)


def _attributes(value: Any) -> Any:
    return value if hasattr(value, "shape") else getattr(value, "__dict__", value)
