"""Runs the `sh` and `python` blocks of the docs, in a generated project."""

import math
import random
import re
import shlex

import numpy as np
import pytest

from tests.launching import ROOT, command, curve, script, summary
from tests.support import key_reference
from tests.support.projects import MYPY, generate

PAGES = ["your-task", "recipes", "the-step", "evaluation", "data", "cluster", "exactness", "debugging", "experiments"]
PAGES += ["large-models", "keys", "streaming"]
KINDS = [("README.md", "none"), ("README.md", "blank")]
KINDS += [(f"docs/{page}.md", "none" if page == "data" else "blank") for page in PAGES]


def type_in(line, project):
    """A plain `python SCRIPT` is forked, which spares it the imports."""
    if re.fullmatch(r"python \w+\.py[^<>|*$]*", line):
        script(*shlex.split(line)[1:], project=project).ok()
    else:
        command("bash", "-e", "-c", line, cwd=project).ok()


def check_recipes(runs):
    last = {run.name: summary(run)["metrics"] for run in runs.iterdir()}
    assert last["dqn"]["val/start_value"] == pytest.approx(0.9**6, abs=0.02)
    assert last["layerwise"]["lr/depth_2"] == last["layerwise"]["lr"] / 4
    assert last["self"]["train/sure"] > 100 and last["self"]["val/accuracy"] > 0.7
    assert last["gan"]["train/generator/loss"] < 3 and 0.3 < last["gan"]["train/critic/loss"] < 2 * math.log(2) + 0.1
    assert last["contrastive"]["val/loss"] < math.log(64) - 0.5
    assert last["terms"]["train/loss"] == last["terms"]["train/loss/labelled"] + last["terms"]["train/loss/entropy"]
    assert np.mean(curve(runs / "weighted", "train/zeros")) == pytest.approx(0.5, abs=0.03)
    assert last["plateau"]["lr"] < 6e-3 / 4 and last["auroc"]["val/auroc"] > 0.97


@pytest.mark.slow
@pytest.mark.parametrize(("page", "examples"), KINDS)
def test_the_commands_of_a_page_work(page, examples, shared_repository, tmp_path):
    project, generator = generate(shared_repository, tmp_path / "new", f"examples={examples}"), random.Random(0)
    for name in ("flats.csv", "more-flats.csv"):
        sizes = [generator.uniform(20, 120) for _ in range(100)]
        (project / name).write_text("area,price\n" + "".join(f"{size},{size * 3}\n" for size in sizes))
    blocks = re.findall(r"(?s)```(sh|python|yaml)\n(.*?)```", (project / page).read_text("utf-8"))
    assert blocks
    for language, code in blocks:
        if name := re.match(r"# (\S+\.(py|yaml))\n", code):
            (project / name[1]).write_text(code)
        elif language == "python":
            (tmp_path / "block.py").write_text(code)
            script(tmp_path / "block.py", project=project).ok()
        else:
            for line in code.replace("\\\n", "").splitlines():
                type_in(line, project)
    if "your-task" in page:
        plain = list(map(float, (project / "losses.txt").read_text().split()))
        assert len(plain) == 60 and curve(project / "runs" / "ported") == pytest.approx(plain, rel=1e-5)
        assert curve(project / "runs" / "two") == pytest.approx(plain, rel=1e-4)
        ported = project / "deep_sea/tasks/ported.py"
        ported.write_text("# mypy: allow-untyped-defs\n" + ported.read_text())  # as in a project
        command(*MYPY, ported, cwd=project).ok()
    if "streaming" in page:
        last = {run.name: summary(run)["metrics"] for run in (project / "runs").iterdir()}
        assert last["packed"]["val/loss"] < 2 and last["tars"]["val/loss"] < 1.5
        assert last["cooled"]["data/best/examples"] == 64 * (8 + 10)
    if "recipes" in page:
        check_recipes(project / "runs")


def test_the_reference_of_keys_is_that_of_the_schemas():
    assert (ROOT / "docs" / "keys.md").read_text() == key_reference.page(), key_reference.__doc__


def test_the_readme_shows_lines_of_train_py():
    shown = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))[1]
    lines = iter(line.partition("#")[0].strip() for line in (ROOT / "train.py").read_text().splitlines())
    assert all(line.strip() in lines for line in shown.splitlines() if line.strip() not in ("", "..."))


def test_links_lead_somewhere_and_settings_exist():
    from accelerate_template import load_config
    from accelerate_template.config.loading import flatten

    keys = {key for file in ROOT.glob("configs/*.yaml") for key in flatten(load_config([file]).model_dump())}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        for link in re.findall(r"\]\((?!http)([\w./-]+)[)#]", text):
            assert (page.parent / link).exists(), (page.name, link)
        sections = "run|task|data|train|schedule|clip|ema|eval|checkpoint|log|wandb|distributed"
        code = "py|csv|json|model|assets|safetensors|update|sbatch|"
        code += "batches|micro_batches|loss|can_update|grad_norm|evaluate|log`|before_step|after_step"
        named = set(re.findall(rf"[` ]((?:{sections})\.(?!{code})[a-z_\d]+)[`=]", text))
        assert named <= keys, page.name
