"""What this repository asks of its own tests, beyond what a project does."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Property tests are seeded and quick, and checks and launches short.
os.environ.setdefault("SECONDS_A_RUN", "0.5")
os.environ.setdefault("PYTHONPATH", str(Path(__file__).parent / "support" / "quick_start"))
QUICK = {"derandomize": True, "max_examples": 40, "deadline": None, "database": None}
settings.register_profile("quick", suppress_health_check=list(HealthCheck), **QUICK)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a test may be skipped only for lack of a GPU, or of a download."""
    report = yield
    may_skip = item.get_closest_marker("gpu") or item.get_closest_marker("download")
    if report.skipped and os.environ.get("CI") and not may_skip:
        report.outcome, report.longrepr = "failed", f"this test may not be skipped in CI: {report.longrepr}"
    return report
