"""Copies the working project into the new one under its own name, and the library as it is."""

import json
import re
import subprocess
from pathlib import Path

ANSWERS = json.loads(r"""{{ cookiecutter | jsonify }}""")
REPOSITORY = Path(json.loads(r"""[{{ repository() | jsonify }}]""")[0])
PACKAGE, KIND, LIBRARY_SOURCE = ANSWERS["package_name"], ANSWERS["examples"], ANSWERS["library"].strip()
LIBRARY = "accelerate_template"

FILES = """
.github/workflows/*.yml .gitignore Makefile constraints.txt pyproject.toml
train.py eval.py export.py plan.py predict.py sweep.py report.py template/**/*.py
tests/__init__.py tests/conftest.py tests/launching.py tests/stand_ins.py tests/test_configs.py
accelerate_configs/*.yaml configs/default.yaml slurm/train.sbatch sweeps/wandb.yaml data/README.md data/digits.csv
cloud/skypilot.yaml docs/*.md
"""
# A project may lack these parts: their files, and in other files the lines from `PART: begin` to `PART: end`.
PARTS = {
    "examples": """
        configs/byol.yaml configs/dpo.yaml configs/finetune.yaml configs/flow.yaml configs/grpo.yaml configs/image.yaml
        configs/lm.yaml configs/ppo.yaml configs/sac.yaml configs/speedrun*.yaml data/*.jsonl
        template/tasks/byol.py template/tasks/dpo.py template/tasks/finetune.py template/tasks/flow.py
        template/tasks/grpo.py template/tasks/image.py template/tasks/lm.py template/tasks/ppo.py template/tasks/sac.py
        template/models/cnn.py template/models/gpt.py template/models/unet.py template/muon.py
        docs/examples.md docs/flow-samples.png docs/fine-tuning.md
    """,
    "tables": "template/tasks/table.py tests/toy.py tests/toy.yaml docs/data.md",
    "blank": "template/tasks/digits.py",
    "generator": "docs/speed.md docs/contributing.md",
}
WANTED = {"all": ["examples", "tables"], "none": ["tables"], "blank": ["blank"]}[KIND]
UNUSED_LIBRARY_FOLDERS = {"all": [], "none": ["chat"], "blank": ["chat", "readers", "tables"]}[KIND]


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
    text = text.replace("# in a project: ", "")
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
    if LIBRARY_SOURCE != "copy":
        url = LIBRARY_SOURCE.removeprefix("git+").replace("file:///", "file://localhost/")  # older pips need a host
        requirement = quoted(f"accelerate-template @ git+{url}")
        pyproject = pyproject.replace("\ndependencies = [\n", f"\ndependencies = [\n    {requirement},\n")
    pattern = rf"(?m)^({'|'.join(values)}) = .*\n"
    return re.sub(pattern, lambda line: values[line[1]] and f"{line[1]} = {values[line[1]]}\n", pyproject)


def content_of(path: Path) -> bytes:
    if path.suffix == ".png":
        return (REPOSITORY / path).read_bytes()
    text = without_marked_parts((REPOSITORY / path).read_text(encoding="utf-8"))
    if KIND == "blank":
        text = text.replace("tasks.table.TableTask", "tasks.digits.Digits")
    return (with_answers(renamed(text)) if path.name == "pyproject.toml" else renamed(text)).encode()


def write(target: Path, content: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(content)


def copy_project(left_out: set[Path]) -> None:
    for path in sorted(files(" ".join([FILES, *PARTS.values()]))):
        if left_out.isdisjoint([path, *path.parents]):
            write(Path(PACKAGE, *path.parts[1:]) if path.parts[0] == "template" else path, content_of(path))


def copy_library(left_out: set[Path]) -> None:
    # An installed generator has the library beside its own package.
    home = REPOSITORY if (REPOSITORY / LIBRARY).is_dir() else REPOSITORY.parents[1]
    for file in sorted((home / LIBRARY).rglob("*")):
        path = file.relative_to(home)
        if file.suffix in (".py", ".typed") and left_out.isdisjoint([path, *path.parents]):
            write(path, file.read_bytes())


not_in_git = untracked()
copy_project(not_in_git | files(" ".join(PARTS[part] for part in PARTS.keys() - WANTED)))
if LIBRARY_SOURCE == "copy":
    copy_library(not_in_git | {Path(LIBRARY, folder) for folder in UNUSED_LIBRARY_FOLDERS})
    Path(".gitattributes").write_text(f"{LIBRARY}/** linguist-vendored\n")
if ANSWERS["license"] == "none":
    Path("LICENSE").unlink()
print(f"Your project is ready. Next: cd {ANSWERS['project_slug']} && make demo")
