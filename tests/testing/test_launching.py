import sys

import psutil
import pytest

from tests.launching import ROOT, Job, command, wait_until


@pytest.mark.slow
def test_a_kill_spares_no_process_that_starts_meanwhile(tmp_path):
    job = Job("bash", "-c", "for _ in $(seq 500); do sleep 20 & echo $!; done; wait", processes=None)
    wait_until(lambda: job.logs[0].read_text().count("\n") > 20)
    started = list(map(int, job.kill().out.split()))
    wait_until(lambda: not any(map(is_alive, started)), 5)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_ci_allows_a_skip_only_for_a_gpu_or_a_download(tmp_path):
    (tmp_path / "test_skips.py").write_text(
        "import pytest\n@pytest.mark.download\ndef test_far(): pytest.skip()\ndef test_lazy(): pytest.skip()\n"
    )
    env = {"CI": "true", "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    said = command(sys.executable, "-m", "pytest", "-p", "tests.repository_rules", cwd=tmp_path, env=env).out
    assert "1 failed, 1 skipped" in said and "FAILED test_skips.py::test_lazy" in said
