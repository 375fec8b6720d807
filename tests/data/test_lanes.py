"""Readers of a stream, simulated in one process."""

import random
from collections import Counter

import datasets
import pytest

from tests.support.streams import batches, first, write_shards

from accelerate_template import Mixture, Shards, UserError, find_files


def of_files(folder, sizes):
    return Shards(find_files(str(write_shards(folder, sizes))), lambda file: map(int, file.read_text().split()))


@pytest.mark.parametrize("size", [8, 12, 16, 20, 50, 64, 100])
def test_a_pass_over_equal_shards_has_each_example_once_and_the_next_another_order(size, tmp_path):
    seen = first(2 * 32 * 150, of_files(tmp_path / "data", [150] * 32), size)
    one, two = seen[: 32 * 150], seen[32 * 150 :]
    assert len(set(one)) == len(set(two)) == 32 * 150 and one != two


@pytest.mark.parametrize("size", [13, 32, 64])
@pytest.mark.parametrize("count", [10, 20, 37, "uneven", "more uneven"])
def test_a_pass_over_other_shards_has_nearly_all(count, size, tmp_path):
    generator = random.Random(0)
    uneven = {"uneven": [generator.randint(5, 500) for _ in range(40)], "more uneven": [1000] * 3 + [10] * 60}
    sizes = uneven.get(count) or [100] * count
    assert len(set(first(sum(sizes), of_files(tmp_path / "data", sizes), size))) >= 0.95 * sum(sizes)


@pytest.mark.parametrize("sizes", [[0, 30, 0, 0, 50], [900, 1, 2], [7], [40] * 64])
def test_any_number_of_readers_gets_the_same_batches_of_any_shards(sizes, tmp_path):
    source = of_files(tmp_path / "data", sizes)
    alone = first(3000, source, 24)
    assert all(first(3000, source, 24, readers) == alone for readers in (2, 3, 7, 24)) and len(set(alone)) > 0.95 * sum(
        sizes
    )


def test_a_batch_comes_from_many_shards(tmp_path):
    assert len({id // 10_000 for id in next(batches(of_files(tmp_path / "data", [50] * 64), 64))}) == 32


def test_shards_without_any_example_are_refused():
    with pytest.raises(UserError, match="no shard has an example"):
        next(batches(Shards(range(8), lambda shard: []), 4))
    assert set(first(50, Shards(range(8), lambda shard: [shard] * (shard == 5)), 4)) == {5}


def test_what_read_draws_follows_from_its_shard_and_pass():
    source = Shards(range(8), lambda shard: ((shard, random.random()) for _ in range(50)))
    assert first(800, source, 8) == first(800, source, 8, readers=4) and len(set(first(800, source, 8))) == 800


PIPELINES = {
    "shuffle": lambda stream: stream.shuffle(seed=0, buffer_size=10, max_buffer_input_shards=1),
    "filter": lambda stream: stream.filter(lambda row: row["n"] % 2),
    "skip": lambda stream: stream.skip(150),
    "take": lambda stream: stream.take(50),
    "with_indices": lambda stream: stream.map(lambda row, index: {"n": row["n"] + 1000 * index}, with_indices=True),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_datasets_stream_gives_the_rows_of_the_unsplit_one(name, capsys):
    stream = PIPELINES[name](datasets.Dataset.from_dict({"n": range(320)}).to_iterable_dataset(8))
    source, expected = Shards(stream), sorted(row["n"] for row in stream)
    assert sorted(row["n"] for row in first(len(expected), source, 8, readers=2)) == expected
    is_split = name in ("shuffle", "filter")
    assert len(source.shards) == (8 if is_split else 1) and (f"`{name}`" in capsys.readouterr().out) != is_split


@pytest.mark.parametrize("seed", range(5))
def test_a_mixture_follows_its_weights_and_each_source_has_its_own_passes(seed):
    generator = random.Random(seed)
    weights = [{name: generator.choice([0, 0.01, 1, 5]) + 0.1 * (name == "a") for name in "abc"} for _ in range(6)]
    sources = {name: [(name, index) for index in range(length)] for name, length in [("a", 13), ("b", 200)]}
    sources["c"] = Shards(range(8), lambda shard: [("c", shard * 5 + row) for row in range(5)])
    mixture, size = Mixture(sources, lambda step: weights[step // 10]), generator.choice([1, 8, 20])
    seen, shares = [], Counter()
    for step, batch, of_three in zip(range(60), batches(mixture, size), batches(mixture, size, 3), strict=False):
        seen += batch
        shares.update(
            {name: size * weight / sum(weights[step // 10].values()) for name, weight in weights[step // 10].items()}
        )
        totals = Counter(name for name, _ in seen)
        assert batch == of_three and all(abs(totals[name] - shares[name]) < 2 for name in "abc")
    for name, length in [("a", 13), ("b", 200), ("c", 40)]:
        counts = Counter(example for example in seen if example[0] == name)
        assert max(counts.values(), default=0) == -(-totals[name] // length)


@pytest.mark.parametrize(
    ("weights", "told"),
    [
        ({"a": -1, "b": 2}, "from 0 for a"),
        ({"a": 0, "b": 0}, "all zero"),
        ({"a": 1, "c": 1}, "name c"),
        ({"a": 1}, "for b"),
    ],
)
def test_wrong_weights_are_refused(weights, told):
    with pytest.raises(UserError, match=told):
        Mixture({"a": [1], "b": [2]}, weights)
