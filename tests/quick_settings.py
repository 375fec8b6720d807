"""Makes this repository's property tests seeded and quick, and its checks and launches short."""

import os
from pathlib import Path

from hypothesis import HealthCheck, settings

os.environ.setdefault("SECONDS_A_RUN", "0.5")
os.environ.setdefault("PYTHONPATH", str(Path(__file__).parent / "support" / "quick_exit"))
QUICK = {"derandomize": True, "max_examples": 40, "deadline": None, "database": None}
settings.register_profile("quick", suppress_health_check=list(HealthCheck), **QUICK)
settings.load_profile("quick")
