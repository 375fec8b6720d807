import shutil
import sys

import pytest

from tests.launching import ROOT, command, script


@pytest.mark.slow
def test_importing_the_project_loads_no_task_and_nothing_heavy_and_changes_no_signal_handler():
    state = "[*map(signal.getsignal, signal.valid_signals()), signal.pthread_sigmask(signal.SIG_BLOCK, [])]"
    code = f"import signal, sys; before = {state}; import template.utils; print(before == {state}, *sys.modules)"
    is_same, *modules = command(sys.executable, "-c", code).ok().out.split()
    assert is_same == "True" and "accelerate_template" in modules
    assert not {*modules} & {"wandb", "datasets", "accelerate"}
    assert {name.split(".")[1] for name in modules if name.startswith("template.")} == {"utils"}


@pytest.mark.slow
def test_each_utility_file_works_alone_in_an_empty_folder(tmp_path):
    uses = {
        "schedules": "cosine_lr(optimizer, 0.5, 0, 4)(2); assert optimizer.param_groups[0]['lr'] == 0.25",
        "clipping": "GradClipper(model, 0.5).clip_gradients(); assert abs(get_grad_norm(model) - 0.5) < 1e-5",
        "ema": "ema = EMA(model, 0.5); model.bias.data += 2; ema.update(); assert abs(ema(x) - model(x) + 1) < 1e-5",
        "timer": "timer = GlobalTimer(); timer.start(); timer.pause(); assert 0 < timer.get_time() == timer.get_time()",
    }
    start = "import sys, torch\nours = [name for name in sys.modules if name.startswith('accelerate_template')]\n"
    start += "sys.modules.update(dict.fromkeys(['template', *ours]))\n"
    start += "model, x = torch.nn.Linear(2, 1), torch.ones(2); model(x).backward()\n"
    start += "optimizer = torch.optim.SGD(model.parameters())\n"
    for name, use in uses.items():
        (folder := tmp_path / name).mkdir()
        shutil.copy(ROOT / "template" / "utils" / f"{name}.py", folder)
        (folder / "use.py").write_text(f"{start}from {name} import *\n{use}")
        script("use.py", project=folder).ok()
