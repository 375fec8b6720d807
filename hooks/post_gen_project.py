"""Copies the working project into the new one, under its own name."""

import json
import re
import subprocess
from pathlib import Path

ANSWERS = json.loads(r"""{{ cookiecutter | jsonify }}""")
REPOSITORY = Path(json.loads(r"""[{{ repository() | jsonify }}]""")[0])
PACKAGE, KIND = ANSWERS["package_name"], ANSWERS["examples"]

FILES = """
.github/workflows/*.yml .gitignore Makefile constraints.txt pyproject.toml
train.py eval.py export.py plan.py predict.py sweep.py report.py
template/**/*.py tests/*.py tests/toy.yaml tests/utils/*.py
accelerate_configs/*.yaml configs/default.yaml slurm/train.sbatch sweeps/wandb.yaml data/README.md data/digits.csv
docs/cluster.md docs/evaluation.md docs/exactness.md docs/experiments.md docs/recipes.md docs/the-step.md
docs/from-a-script.md docs/keys.md docs/large-models.md docs/utilities.md docs/your-task.md
"""
# A project may lack these parts: their files, and in other files the lines from `PART: begin` to `PART: end`.
PARTS = {
    "examples": """
        configs/byol.yaml configs/finetune.yaml configs/flow.yaml configs/image.yaml configs/lm.yaml configs/sac.yaml
        configs/speedrun*.yaml data/numbers.jsonl template/tasks/byol.py template/tasks/finetune.py
        template/tasks/flow.py template/tasks/image.py template/tasks/lm.py template/tasks/sac.py
        template/models/cnn.py template/models/gpt.py template/models/unet.py template/data/images.py
        template/data/text.py template/training/muon.py tests/test_examples.py docs/examples.md docs/flow-samples.png
        template/chat/*.py tests/test_finetune.py tests/test_pictures.py tests/chats.py docs/fine-tuning.md
    """,
    "readers": """
        template/tables/*.py template/tasks/table.py template/data/sources.py
        template/data/cache.py template/data/formats.py template/data/grids.py
        template/data/hub.py template/data/lines.py template/data/records.py template/data/totals.py
        template/data/split_names.py template/data/workbooks.py
        template/data/stream.py tests/test_tables.py tests/test_readers.py docs/data.md
    """,
    "selftests": """
        tests/toy.* tests/utils/*.py tests/test_config.py tests/test_flaws.py tests/test_gpu.py tests/test_study.py
        tests/test_train.py
    """,
    "compat": "template/compat/*.py",
    "blank": "template/tasks/digits.py",
    "generator": "",
}
WITH_TABLES = ["readers", "selftests", "compat"]
WANTED = {"all": ["examples", *WITH_TABLES], "none": WITH_TABLES, "blank": ["blank"]}[KIND]


def files(patterns: str) -> set[Path]:
    return {path.relative_to(REPOSITORY) for pattern in patterns.split() for path in REPOSITORY.glob(pattern)}


def untracked() -> set[Path]:
    if not (REPOSITORY / ".git").exists():
        return set()
    listing = subprocess.run(["git", "ls-files", "-z", "--others", "--directory"], cwd=REPOSITORY, capture_output=True)
    return set(map(Path, listing.stdout.decode().split("\0")[:-1]))


def without_marked_parts(text: str) -> str:
    for part in PARTS.keys() - WANTED:
        text = re.sub(rf"(?ms)^ *(#|<!--) {part}: begin.*?{part}: end[^\n]*\n", "", text)
    text = re.sub(rf"(?m)^ *(#|<!--) ({'|'.join(WANTED)}): (begin|end).*\n", "", text)
    return re.sub(r"\n+(?=\n{3}|\n\Z)", "", text)  # the blank lines that stood around the marks


def renamed(text: str) -> str:
    """Only where the word is the package: in an import, a dotted name, a path, or alone in quotes."""
    pattern = r'(?<![\w./-])template(?=\.[a-z_]|/| import )|(?<=import )template\b|(?<=")template(?=")'
    return re.sub(r"(?m)^( *)(from \S+ import )([\w, ]+)$", wrapped, re.sub(pattern, PACKAGE, text))


def wrapped(line: re.Match[str]) -> str:
    """An import that a long name pushed over the formatter's limit."""
    indent, start, names = line.groups()
    listed = "".join(f"{indent}    {name},\n" for name in names.split(", "))
    return line[0] if len(line[0]) <= 120 else f"{indent}{start}(\n{listed}{indent})"


def with_answers(pyproject: str) -> str:
    def quoted(text: str) -> str:
        return json.dumps(" ".join(text.replace("\x7f", " ").split()), ensure_ascii=False)

    values = {
        "name": quoted(ANSWERS["project_slug"]),
        "description": quoted(ANSWERS["description"]),
        "authors": "[{ name = " + quoted(ANSWERS["author"]) + " }]" if ANSWERS["author"].strip() else "",
        "license": "" if ANSWERS["license"] == "none" else quoted(ANSWERS["license"]),
    }
    pattern = rf"(?m)^({'|'.join(values)}) = .*\n"
    return re.sub(pattern, lambda line: values[line[1]] and f"{line[1]} = {values[line[1]]}\n", pyproject)


def content_of(path: Path) -> bytes:
    if path.suffix == ".png":
        return (REPOSITORY / path).read_bytes()
    text = without_marked_parts((REPOSITORY / path).read_text(encoding="utf-8"))
    if KIND == "blank":
        text = text.replace("tasks.table.TableTask", "tasks.digits.Digits")
    return (with_answers(renamed(text)) if path.name == "pyproject.toml" else renamed(text)).encode()


left_out = untracked() | files(" ".join(PARTS[part] for part in PARTS.keys() - WANTED))
for path in sorted(files(" ".join([FILES, *PARTS.values()]))):
    if left_out.isdisjoint([path, *path.parents]):
        target = Path(PACKAGE, *path.parts[1:]) if path.parts[0] == "template" else path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content_of(path))
if ANSWERS["license"] == "none":
    Path("LICENSE").unlink()
print(f"Your project is ready. Next: cd {ANSWERS['project_slug']} && make demo")
