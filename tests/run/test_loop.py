"""What works in a hand-written loop works here, or the run says why not."""

import json
import signal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.launching import curve, outcome, script
from tests.support import idioms
from tests.support.idioms import LIKE_A_PLAIN_LOOP, plain_loop
from tests.support.launches import assert_like_a_plain_loop, here, words

from accelerate_template import evaluate_run, load_config, load_task
from accelerate_template.task import build_task


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    """Each idiom on two processes: unbroken, and killed in a step and run again. All share a few launches."""
    folder, chosen = (
        tmp_path_factory.mktemp("idioms"),
        [*LIKE_A_PLAIN_LOOP, idioms.Noisy, idioms.Lazy, idioms.Switching],
    )

    def launch(name, idiom_list, **env):
        runs = [
            words(each, "train.micro_batch_size=4", f"run.dir={folder / name / each.__name__}") for each in idiom_list
        ]
        return script("tests/support/many.py", json.dumps(runs), processes=2, env=env)

    launch("unbroken", chosen).ok()
    for idiom in chosen:
        assert -signal.SIGKILL in launch("killed", [idiom], KILL_AT="11").statuses
    launch("killed", chosen).ok()
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("idiom", LIKE_A_PLAIN_LOOP)
def test_an_idiom_trains_as_in_a_plain_loop_and_eval_repeats_it(idiom, run, capsys):
    found = here(run, idiom, "train.micro_batch_size=5")
    assert capsys.readouterr().err == ""
    assert_like_a_plain_loop(run)
    for weights, key in [("final", "val/loss"), ("ema", "val_ema/loss")]:
        assert evaluate_run(run, weights)[key] == pytest.approx(found["metrics"][key], rel=1e-12)
    assert evaluate_run(run, "best")["val/loss"] == pytest.approx(found["best"]["value"], rel=1e-12)


@pytest.mark.slow
def test_idioms_hold_on_two_processes_and_across_a_kill(on_two, tmp_path):
    for idiom in LIKE_A_PLAIN_LOOP:
        assert_like_a_plain_loop(on_two / "unbroken" / idiom.__name__)
    for run in (on_two / "unbroken").iterdir():
        assert outcome(on_two / "killed" / run.name) == outcome(run), run.name
        assert json.loads((on_two / "killed" / run.name / "launches.jsonl").read_text().splitlines()[1])["step"] >= 6
    for idiom in (idioms.Noisy, idioms.Lazy, idioms.Switching):
        here(one := tmp_path / idiom.__name__, idiom)
        assert curve(one, "val/loss") == pytest.approx(curve(on_two / "unbroken" / one.name, "val/loss"), rel=1e-9)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    widths=st.lists(st.integers(3, 9), min_size=1, max_size=3),
    optimizer=st.sampled_from(["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "NAdam", "RAdam", "Adamax"]),
    chosen=st.sets(st.sampled_from(["spectral", "batch_norm", "unfreeze", "step_lr", "hook", "unused"]), max_size=4),
    seed=st.integers(0, 99),
)
def test_any_model_optimizer_and_idioms_give_a_plain_loops_weights(widths, optimizer, chosen, seed, tmp_path_factory):
    run = tmp_path_factory.mktemp("drawn")
    drawn = [f"task.widths={widths}", f"task.optimizer={optimizer}", f"task.idioms={sorted(chosen)}", f"seed={seed}"]
    for limit in ("0.001", "null"):
        here(run, idioms.Drawn, *drawn, "eval.every=8", "checkpoint.every=99", f"run.time_limit={limit}")
    state, _ = plain_loop(build_task(load_config([run / "config.yaml"])))
    torch.testing.assert_close(load_task(run).state_dict(), state, rtol=1e-6, atol=1e-6)
