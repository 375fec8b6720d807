import ast
import shutil
import sys

import pytest

from template import utils
from tests.launching import ROOT, command


@pytest.mark.slow
def test_importing_utils_loads_nothing_heavy_and_nothing_else_of_ours():
    code = f"import sys, {utils.__name__}; print(*sys.modules)"
    modules = set(command(sys.executable, "-c", code).ok().out.split())
    assert not modules & {"wandb", "datasets", "accelerate"}
    package = utils.__name__.removesuffix("utils")
    folders = {name.split(".")[1] for name in modules if name.startswith(package)}
    assert folders == {"utils"}


@pytest.mark.slow
def test_importing_the_library_changes_no_signal_handler():
    state = "[*map(signal.getsignal, signal.valid_signals()), signal.pthread_sigmask(signal.SIG_BLOCK, [])]"
    code = f"import signal; before = {state}; import template.utils, accelerate_template; print(before == {state})"
    assert command(sys.executable, "-c", code).ok().out.strip() == "True"


def test_no_two_files_of_the_library_import_each_other():
    library, imports = ROOT / "accelerate_template", {}
    for file in library.rglob("*.py"):
        imports[file] = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                place = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                imports[file] |= {place.with_suffix(".py"), *(place / f"{alias.name}.py" for alias in node.names)}
    assert len(imports) > 50
    assert not [(file, other) for file in imports for other in imports[file] if file in imports.get(other, ())]


@pytest.mark.slow
def test_each_utility_file_works_alone_in_an_empty_folder(tmp_path):
    uses = {
        "schedules": "cosine_lr(optimizer, 0.5, 0, 4)(2); assert optimizer.param_groups[0]['lr'] == 0.25",
        "clipping": "GradClipper(model, 0.5).clip_gradients(); assert abs(get_grad_norm(model) - 0.5) < 1e-5",
        "ema": "ema = EMA(model, 0.5); model.bias.data += 2; ema.update(); assert abs(ema(x) - model(x) + 1) < 1e-5",
        "timer": "timer = GlobalTimer(); timer.start(); timer.pause(); assert 0 < timer.get_time() == timer.get_time()",
    }
    start = "import sys, torch; sys.modules['template'] = sys.modules['accelerate_template'] = None\n"
    start += "model, x = torch.nn.Linear(2, 1), torch.ones(2); model(x).backward()\n"
    start += "optimizer = torch.optim.SGD(model.parameters())\n"
    for name, use in uses.items():
        (folder := tmp_path / name).mkdir()
        shutil.copy(ROOT / "template" / "utils" / f"{name}.py", folder)
        command(sys.executable, "-c", f"{start}from {name} import *\n{use}", cwd=folder).ok()
