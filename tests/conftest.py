import os
import shutil
import signal
import tempfile

import pytest
import torch

from . import launching

HAS_GPU = torch.cuda.is_available()


def pytest_configure(config):
    scratch = tempfile.mkdtemp(prefix="tests-")
    config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
    os.environ.update(OMP_NUM_THREADS="1", HF_DATASETS_CACHE=scratch, HF_HUB_OFFLINE="1")
    os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", WANDB_BASE_URL="http://127.0.0.1:9")
    os.environ.update(WANDB_CONFIG_DIR=scratch, WANDB_CACHE_DIR=scratch, NETRC=f"{scratch}/netrc")
    os.environ.pop("WANDB_API_KEY", None)
    torch.set_num_threads(1)
    # `nohup` and `&` ignore these, and launched runs would inherit that. They do not inherit a handler.
    for each in (signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(each) == signal.SIG_IGN:
            signal.signal(each, lambda *_: None)
    # selftests: begin
    from hypothesis import HealthCheck, settings

    quick = {"derandomize": True, "max_examples": 40, "deadline": None, "database": None}
    settings.register_profile("quick", suppress_health_check=list(HealthCheck), **quick)
    settings.load_profile("quick")
    # selftests: end


@pytest.fixture(autouse=True)
def in_the_project(monkeypatch, request):
    if not request.node.get_closest_marker("gpu"):  # the others start more processes than there may be GPUs
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    elif not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    monkeypatch.chdir(launching.ROOT)
    yield
    launching.Job.end_all()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"
