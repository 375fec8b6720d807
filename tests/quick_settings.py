"""Makes this repository's property tests seeded and quick, and its many configs' checks short."""

import os

from hypothesis import HealthCheck, settings

os.environ.setdefault("SECONDS_A_RUN", "0.5")
QUICK = {"derandomize": True, "max_examples": 40, "deadline": None, "database": None}
settings.register_profile("quick", suppress_health_check=list(HealthCheck), **QUICK)
settings.load_profile("quick")
