import itertools
import json

from accelerate_template import load_config
from accelerate_template.readers.records import Source
from accelerate_template.readers.stream import Stream


def test_a_stream_resumed_three_times_gives_the_batches_of_an_unbroken_one(tmp_path, monkeypatch):
    for shard in range(4):
        (tmp_path / f"{shard}.jsonl").write_text("".join(f'{{"n": {shard * 25 + n}}}\n' for n in range(25)))
    config = load_config(overrides=[f"data.path={tmp_path}", "data.shuffle_buffer=20", "data.streaming=true"])

    def take(count, position=None):
        draws = list(itertools.islice(Stream(config).draws(8, position), count))
        return [source[int(i)]["n"] for source, indices, *_ in draws for i in indices], json.dumps(draws[-1][2])

    held = {row["n"] for row in Stream(config).validation_rows()}
    unbroken, resumed, position = take(30)[0], [], "null"
    for count in (4, 1, 13, 12):
        numbers, position = take(count, json.loads(position))
        resumed += numbers
    assert resumed == unbroken and unbroken[:96] != unbroken[96:192] != sorted(unbroken[96:192])
    assert sorted(unbroken[:96]) == sorted(unbroken[96:192]) == sorted(set(range(100)) - held) and len(held) == 4

    stream, opened, shard = Stream(config), [], Source.shard
    monkeypatch.setattr(Source, "shard", lambda self, index: opened.append(index) or shard(self, index))
    next(stream.draws(2, [1000, 3, 0, 0]))
    assert len(opened) == 1
