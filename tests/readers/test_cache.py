import os

import pytest

from tests.launching import train


@pytest.mark.slow
def test_processes_do_not_race_on_an_empty_cache(run, tmp_path):
    result = train(run, "train.steps=1", processes=3, env={"HF_DATASETS_CACHE": str(tmp_path / "cache")}).ok()
    assert result.out.count("1,797 rows") == 1
    train(tmp_path / "one", "train.steps=1", env={"HF_DATASETS_CACHE": str(tmp_path / "alone")}).ok()
    assert sorted(os.listdir(tmp_path / "cache/prepared")) == sorted(os.listdir(tmp_path / "alone/prepared"))
