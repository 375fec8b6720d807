import time

import pytest

from template.utils import GlobalTimer, exclude_from_timer


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


def test_timer_counts_only_while_running_and_carries_its_total(clock):
    timer, resumed = GlobalTimer(), GlobalTimer()
    for action in (timer.start, timer.pause, timer.resume):
        action()
        clock[0] += 1
    resumed.load_state_dict(timer.state_dict())
    resumed.start()
    clock[0] += 1
    assert resumed.get_time() == 3
    resumed.reset()
    assert resumed.get_time() == 0


def test_exclusion_nests_survives_exceptions_and_keeps_the_name(clock):
    timer = GlobalTimer()

    @exclude_from_timer(timer)
    def evaluate():
        with exclude_from_timer(timer):
            clock[0] += 1
        clock[0] += 1
        raise KeyError

    for running in (False, True):
        with pytest.raises(KeyError):
            evaluate()
        assert (timer.running, timer.get_time()) == (running, 0)
        timer.start()
    assert evaluate.__name__ == "evaluate"
