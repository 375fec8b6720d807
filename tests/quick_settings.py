"""Makes this repository's property tests seeded and quick, and its many configs' checks short."""

from hypothesis import HealthCheck, settings

from accelerate_template.testing import config_checks

config_checks.SECONDS_A_RUN = 0.7
QUICK = {"derandomize": True, "max_examples": 40, "deadline": None, "database": None}
settings.register_profile("quick", suppress_health_check=list(HealthCheck), **QUICK)
settings.load_profile("quick")
