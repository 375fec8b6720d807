"""Makes property tests seeded and quick."""

from hypothesis import HealthCheck, settings

QUICK = {"derandomize": True, "max_examples": 40, "deadline": None, "database": None}
settings.register_profile("quick", suppress_health_check=list(HealthCheck), **QUICK)
settings.load_profile("quick")
