"""Teaches SmolLM2-135M with LoRA to turn a request for a table into JSON, and counts exact answers to new requests."""

import csv
import json
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from .finetuning import MODEL
from .measuring import print_table, python

SYSTEM = 'Reply with JSON: {"name": text, "people": number, "time": "H:MM"}'
TRAINED_NAMES = """Ada Ben Carla Dev Elena Farid Grace Hugo Ines Jon Kim Luis Mona Nils Olga Pete Rosa Sam Tara Uma
Aaron Beatriz Chloe Dmitri Esther Felix Gustavo Hana Ivan Jasmine Kofi Leila Marcus Nadia Oscar Priya Quentin Ruth
Stefan Tobias Ursula Victor Wanda Yusuf Zainab Amara Bruno Cecilia Derek Eva Fiona Gordon Helga Isaac Julia Kevin"""
HELD_OUT_NAMES = "Vera Will Xavier Yara Zoe Anton Bianca Colin Dora Emil"
COUNTS = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
REQUESTS = [
    "A table for {people} at {time}, please. The name is {name}.",
    "This is {name}. Can {people} of us come at {time}?",
    "Book {time} for {name}, party of {people}.",
    "We are {people}. Is {time} free? Put it under {name}.",
]


def write_chats(file: Path, names: str, count: int) -> list[Any]:
    draw, chats, answers = random.Random(names), [], []
    for _ in range(count):
        name, people, hour = draw.choice(names.split()), draw.randrange(2, 10), draw.randrange(1, 10)
        minutes = draw.choice(["", ":15", ":30", ":45"])
        request = draw.choice(REQUESTS).format(name=name, people=COUNTS[people - 2], time=f"{hour}{minutes} pm")
        answers.append({"name": name, "people": people, "time": f"{hour}{minutes or ':00'}"})
        turns = {"system": SYSTEM, "user": request, "assistant": json.dumps(answers[-1])}
        chats.append({"messages": [{"role": role, "content": content} for role, content in turns.items()]})
    file.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return answers


def is_right(prediction: str, answer: Any) -> bool:
    """Words around the JSON do no harm."""
    with suppress(ValueError):
        return json.loads(prediction[prediction.index("{") : prediction.index("}") + 1]) == answer
    return False


def run() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_chats(trained := Path(folder, "trained.jsonl"), TRAINED_NAMES, 320)
        answers = write_chats(held_out := Path(folder, "held-out.jsonl"), HELD_OUT_NAMES, 30)
        settings = ["--config=configs/finetune.yaml", f"model.name={MODEL}", "task.lora_rank=8", "task.max_length=112"]
        settings += [f"data.path={trained}", f"data.val_path={held_out}", "train.batch_size=4", "eval.every=1000"]
        budgets = {"base": ["optim.lr=0", "train.steps=1"], "tuned": ["optim.lr=1e-3", "train.epochs=1"]}
        for name, budget in budgets.items():
            start, output = time.perf_counter(), Path(folder, f"{name}.csv")
            python("train.py", *settings, *budget, "wandb.mode=disabled", f"run.dir={folder}/{name}")
            python("predict.py", f"{folder}/{name}", str(held_out), f"--output={output}")
            with output.open(encoding="utf-8", newline="") as file:
                predictions = [row["prediction"] for row in csv.DictReader(file)]
            right = sum(map(is_right, predictions, answers))
            rows.append([name, f"{right} of {len(answers)}", time.perf_counter() - start, repr(predictions[0][:70])])
    print_table(["model", "exactly right", "seconds to train and answer", "its first answer"], rows)
