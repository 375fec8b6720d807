"""Runs the `sh` and `python` blocks of the docs, in a generated project."""

import random
import re

import pytest

from ..launching import ROOT, command, summary
from .test_generation import generate, repository  # noqa: F401

PAGES = ["README.md", "docs/your-task.md", "docs/data.md", "docs/cluster.md", "docs/exactness.md", "docs/utilities.md"]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*PAGES, "docs/experiments.md"])
def test_the_commands_of_a_page_work(page, repository, tmp_path):  # noqa: F811
    project, generator = generate(repository, tmp_path / "new", "examples=none"), random.Random(0)
    for name in ("flats.csv", "more-flats.csv"):
        sizes = [generator.uniform(20, 120) for _ in range(100)]
        (project / name).write_text("area,price\n" + "".join(f"{size},{size * 3}\n" for size in sizes))
    blocks = re.findall(r"(?s)```(sh|python|yaml)\n(.*?)```", (project / page).read_text("utf-8"))
    assert blocks
    for language, code in blocks:
        if name := re.match(r"# (\S+\.(py|yaml))\n", code):
            (project / name[1]).write_text(code)
        else:
            command(*{"sh": ["bash", "-e"], "python": ["python"]}[language], "-c", code, cwd=project).ok()
    if "your-task" in page:
        assert summary(project / "runs" / "dqn")["metrics"]["val/start_value"] == pytest.approx(0.9**6, abs=0.02)


def test_links_lead_somewhere_and_settings_exist():
    from template.config import flatten, load_config

    keys = {key for file in ROOT.glob("configs/*.yaml") for key in flatten(load_config([file]).model_dump())}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / link).exists(), (page.name, link)
        sections = "run|task|data|train|schedule|clip|ema|eval|checkpoint|log|wandb|distributed"
        named = set(
            re.findall(rf"[` ]((?:{sections})\.(?!py|json|model|assets|safetensors|update|sbatch)[a-z_\d]+)[`=]", text)
        )
        assert named <= keys, page.name
