import itertools
import json

import pytest

from tests.support.streams import first

from accelerate_template import load_config
from accelerate_template.config.schema import HoldOut
from accelerate_template.readers.stream import Stream


@pytest.fixture
def config(tmp_path):
    for shard in range(4):
        (tmp_path / f"{shard}.jsonl").write_text("".join(f'{{"n": {shard * 25 + n}}}\n' for n in range(25)))
    return load_config(overrides=[f"data.path={tmp_path}", "data.shuffle_buffer=20", "data.streaming=true"])


def test_a_stream_trains_on_all_that_it_does_not_hold_out(config):
    held, seen = {row["n"] for row in Stream(config).validation_rows()}, first(400, Stream(config), 8, readers=2)
    assert {row["n"] for row in seen} == set(range(100)) - held and len(held) == 4


def test_the_order_of_earlier_runs_resumes_to_the_batches_of_an_unbroken_one(config):
    config = config.with_hold_out(HoldOut(0, 0.2, by="shuffle"))

    def take(count, position=None):
        draws = list(itertools.islice(Stream(config).in_earlier_order.draws(8, position), count))
        return [source[int(i)]["n"] for source, indices, *_ in draws for i in indices], json.dumps(draws[-1][2])

    unbroken, resumed, position = take(30)[0], [], "null"
    for count in (4, 1, 13, 12):
        numbers, position = take(count, json.loads(position))
        resumed += numbers
    assert resumed == unbroken and unbroken[:96] != unbroken[96:192] != sorted(unbroken[96:192])
    assert sorted(unbroken[:96]) == sorted(unbroken[96:192]) == list(range(4, 100))
