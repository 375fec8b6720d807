"""Every file in configs/ resumes exactly, evaluates repeatably, and trains the same on other processes."""

import pytest

from . import stand_ins
from .launching import ROOT
from accelerate_template.testing.config_checks import check_exactness


# generator: begin
@pytest.mark.slow
# generator: end
@pytest.mark.parametrize("config", sorted((ROOT / "configs").rglob("*.yaml")), ids=lambda file: file.stem)
def test_config_resumes_exactly_and_is_free_of_the_layout(config, tmp_path):
    stand_in = getattr(stand_ins, config.stem.replace("-", "_"), stand_ins.default)
    check_exactness(tmp_path, [f"--config={config}", *stand_in(tmp_path)])
