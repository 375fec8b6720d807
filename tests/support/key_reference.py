"""Makes the reference of all keys from the schemas: python -m tests.support.key_reference > docs/keys.md"""

import json
from typing import Literal, get_args, get_origin

from accelerate_template import Config, load_config
from accelerate_template.config.loading import fields_of, flatten
from accelerate_template.config.targets import TARGETED, schema_of

START = """# All keys

To see every key with its value for your own config, your task's and your model's too:

```sh
python train.py --help
```

Settings come from `configs/default.yaml`, then from each `--config FILE`, then from each `key=value`.

| to set | write |
|---|---|
| no value | `ema.decay=null` |
| a list, or one of its items | `eval.splits=[val,test]`, `eval.splits.0=test` |
| a duration | `run.time_limit=1h30m` |
| another class, which starts its section afresh | `optim._target_=torch.optim.SGD optim.lr=0.1` |

An unknown key is refused. Text that looks like something else, such as `None` or `(1,2)`, gets a warning unless it is
in quotes. A config file may have 200,000 bytes and 20 levels, and with its aliases expanded 20,000 values and a million
characters.

The defaults below are those of `configs/default.yaml` as it ships.
"""
TASKS = {"tables": ["default"], "examples": ["image", "byol", "lm", "finetune", "dpo", "grpo", "ppo", "sac", "flow"]}


def table(title, fields, config):
    values = flatten(config.model_dump(mode="json"))
    lines = [f"\n## {title}\n", "| key | default | meaning |", "|---|---|---|"]
    for key, field in fields:
        key += "._target_" * (key in TARGETED)
        shown = values[key] if isinstance(values[key], str) and values[key].isprintable() else json.dumps(values[key])
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        meaning = field.description + f" One of `{'`, `'.join(choices)}`." * bool(choices)
        lines.append(f"| `{key}` | `{shown}` | {meaning} |")
    return "\n".join(lines) + "\n"


def page():
    sections = {}
    for key, field in fields_of(Config):
        sections.setdefault(key.partition(".")[0] if "." in key else "The basics", []).append((key, field))
    text = START + "".join(table(title, fields, load_config()) for title, fields in sections.items())
    for part, names in TASKS.items():
        text += f"<!-- {part}: begin -->\n"
        for name in names:
            config = load_config([f"configs/{name}.yaml"])
            text += table(f"task, in configs/{name}.yaml", fields_of(schema_of("task", config.task), "task."), config)
        text += f"<!-- {part}: end -->\n"
    return text


if __name__ == "__main__":
    print(page(), end="")
