"""`Shards` and `Mixture`: data that processes and workers share the reading of, and several sources as one."""

import functools
import itertools
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..console import note
from ..errors import UserError, did_you_mean
from ..redaction import hide_setting
from ..remote import as_url, url_of
from .datasets import is_hub_stream, is_indexed, stages_of
from .remote_files import RemoteFiles, borrowed, is_web_address, stat_of

FIRST_BYTES = 4096
# The stages of a `datasets` pipeline that give the same rows shard by shard, without the end of their class's name.
SPLITTABLE = {"", "Arrow", "RebatchedArrow", "SelectColumns", "Mapped", "Filtered", "Formatted"}
SPLITTABLE |= {"BufferShuffled", "InterleavedShards", "VerticallyConcatenatedMultiSources"}


class ShardFacts(NamedTuple):
    name: str
    size: int | None = None  # of a file, in bytes
    checksum: int | None = None  # of its first bytes, or in a bucket of its version


class Shards:
    """A stream that processes and loader workers share: `Shards(files, read)`, or `Shards(stream)` of `datasets`.

    `read(shard)` gives a shard's examples, the same ones each time. It may filter and pack. `decode(example)` runs
    after the shuffle, once, and under the example's seed.
    """

    def __init__(
        self,
        shards: Any,
        read: Callable[[Any], Iterable[Any]] | None = None,
        decode: Callable[[Any], Any] | None = None,
    ) -> None:
        if is_hub_stream(shards) and read is None:
            count = _count_shards(shards)
            shards, read = range(count), functools.partial(_rows_of, shards, count)
        if isinstance(shards, str | os.PathLike | set) or not isinstance(shards, Iterable) or not callable(read):
            raise UserError(
                "Shards takes a list, such as find_files(path) gives, and a function that reads one item of it"
            )
        self.shards = shards.paths if isinstance(shards, RemoteFiles) else list(shards)
        self.read, self.decode = read, decode
        if not self.shards:
            raise UserError("Shards got an empty list")

    @functools.cached_property
    def facts(self) -> list[ShardFacts]:
        places = list(map(self.place, range(len(self.shards))))
        facts = list(map(facts_of, places, itertools.count()))
        if any(each.size is not None for each in facts):  # so they are files
            for place, each in zip(places, facts, strict=True):
                if each.size is None and isinstance(place, str | os.PathLike) and not os.path.exists(place):
                    raise UserError(f"the shard {each.name} is missing")
        return facts

    def place(self, number: int) -> object:
        """Returns the shard's file, if it is one."""
        return self.shards[number]

    def name(self, number: int) -> str:
        return label_of(self.place(number), number)

    def examples(self, number: int) -> Iterator[Any]:
        """Names the shard in any fault."""
        try:
            known = self.facts[number] if "facts" in vars(self) else ShardFacts("")
            is_local = known.checksum is not None and not as_url(known.name)
            if is_local and facts_of(self.place(number), number)[1:] != known[1:]:
                raise UserError(f"the shard {known.name} has gone or changed since this launch began")
            with borrowed(self.shards[number]) as shard:
                yield from self.read(shard)
        except Exception as error:
            error.add_note(f"It came from reading the shard {self.name(number)}.")
            raise


def label_of(shard: object, number: int) -> str:
    return (
        hide_setting("", url_of(Path(shard)) or os.fspath(shard))
        if isinstance(shard, str | os.PathLike)
        else f"number {number}"
    )


def facts_of(shard: object, number: int) -> ShardFacts:
    if (url := as_url(name := label_of(shard, number))) and not is_web_address(url):
        with suppress(UserError):  # then `read` has its own way to it
            return ShardFacts(name, *(stat_of(url) or ()))
    if not (isinstance(shard, str | os.PathLike) and os.path.isfile(shard)):
        return ShardFacts(label_of(shard, number))
    with open(shard, "rb") as file:
        return ShardFacts(label_of(shard, number), os.path.getsize(shard), zlib.crc32(file.read(FIRST_BYTES)))


def changed_shards(before: list[Any], now: list[Any]) -> list[str]:
    """Takes the facts of two launches, and names the first few shards that differ. Their folder may have moved."""
    if [each[1:] for each in map(list, before)] == [each[1:] for each in map(list, now)] and before[0][1] is not None:
        return []
    old, new = ({(os.path.basename(name), *rest): name for name, *rest in facts} for facts in (before, now))
    names = {key[0] for key in new}
    lines = [
        f"the shard {old[key]} {'has changed' if key[0] in names else 'is missing'}" for key in old if key not in new
    ]
    lines += [f"the shard {new[key]} is new" for key in new if key not in old and not lines]
    return lines[:5] or ["the shards are in another order"] * ([*old] != [*new])


def _count_shards(stream: Any) -> int:
    if getattr(stream, "_distributed", None):
        raise UserError("Shards splits a stream among the processes itself: leave out split_dataset_by_node")
    for stage in stages_of(stream):
        kind = type(stage).__name__.removesuffix("Iterable").removesuffix("Examples")
        options = [option for option in ("with_indices", "drop_last_batch") if getattr(stage, option, False)]
        if kind not in SPLITTABLE or options:
            step = options[0] if options else "interleave_datasets" if "Cycling" in kind else kind.lower()
            note(f"after `{step}` a stream's shards would give other rows, so it counts as one shard that all read")
            return 1
    return stream.num_shards


def _rows_of(stream: Any, count: int, number: int) -> Iterator[dict[str, Any]]:
    # Unlike plain iteration, `iter` does not shard again in a loader worker.
    for columns in (stream.shard(count, number) if count > 1 else stream).iter(64):
        yield from (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))


class Mixture:
    """Training data from named sources, each with an index or `Shards`.

    `weights` has a number from 0 for each name, or is a function from the step to such a dict.
    """

    def __init__(
        self, sources: Mapping[str, Any], weights: Mapping[str, float] | Callable[[int], Mapping[str, float]]
    ) -> None:
        if not (isinstance(sources, Mapping) and sources and all(isinstance(name, str) for name in sources)):
            raise UserError("Mixture takes a dict of sources by name")
        for name, source in sources.items():
            if not (isinstance(source, Shards) or is_indexed(source)) or is_hub_stream(source):
                raise UserError(f"the source {name} of the Mixture must have a length and an index, or be Shards")
            if not isinstance(source, Shards) and not len(source):
                raise UserError(f"the source {name} of the Mixture is empty")
        self.sources, self.weights = dict(sorted(sources.items())), weights
        self.shares(0)

    def shares(self, step: int) -> list[float]:
        """Returns each source's share of the step's batch."""
        weights = self.weights(step) if callable(self.weights) else self.weights
        whose = f"the Mixture's weights{f' at step {step}' * callable(self.weights)}"
        if not isinstance(weights, Mapping):
            raise UserError(f"{whose} must be a dict with a number for each source")
        for name in itertools.chain(weights, self.sources):
            if name not in self.sources:
                raise UserError(f"{whose} name {name}, which is no source{did_you_mean(str(name), self.sources)}")
            if not (hasattr(weight := weights.get(name), "__float__") and 0 <= float(weight) < math.inf):  # type: ignore[arg-type]
                raise UserError(f"{whose} need a number from 0 for {name}, not {weight!r}")
        if not (total := sum(map(float, weights.values()))):
            raise UserError(f"{whose} are all zero")
        return [float(weights[name]) / total for name in self.sources]


def sources_of(dataset: Any, name: str) -> dict[str, Any]:
    """Returns a mixture's sources as NAME/SOURCE, or else the dataset itself."""
    if isinstance(dataset, Mixture):
        return {f"{name}/{own}": source for own, source in dataset.sources.items()}
    return {name: dataset}
