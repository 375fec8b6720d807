"""Tables to read, and the arrays that the table task makes of them."""

import csv
import io

from template.tasks.table import TableTask

from accelerate_template import load_config
from accelerate_template.task import build_task


def as_text(rows, separator=",", end="\n", quoting=csv.QUOTE_MINIMAL):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=end, quoting=quoting).writerows(rows)
    return text.getvalue()


def task_of(path, content=None, *settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return build_task(load_config(overrides=[f"data.path={path}", *settings]))


def arrays(task):
    return [{name: array.tolist() for name, array in task.dataset(s).arrays.items()} for s in ("train", "val")]


class Slow(TableTask):
    def predict(self, source, output):
        super().predict(source, output)
        output.with_name("late.csv").write_text("mine")
