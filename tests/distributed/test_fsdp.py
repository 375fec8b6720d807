import json

import pytest
import torch
from safetensors.torch import load_file

from tests.launching import TOY, assert_close, curve, outcome, script, summary, train
from tests.support import algorithms, idioms, large, stateful
from tests.support.idioms import STEPS
from tests.support.launches import FSDP, as_if_large, assert_like_a_plain_loop, here, words
from tests.support.layouts import assert_plain, noted

from accelerate_template import load_config, load_task
from accelerate_template.task import build_task


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="find_unused_parameters needs torch 2.13")
def test_processes_may_use_different_parameters(run, tmp_path):
    settings = words(large.Routed, "train.batch_size=12", "distributed.find_unused_parameters=true", FSDP)
    train(tmp_path / "one", *settings).ok()
    train(run, *settings, processes=2).ok()
    assert curve(run) == pytest.approx(curve(tmp_path / "one"), rel=1e-6)


@pytest.mark.slow
def test_two_by_two_hsdp_gives_the_losses_norms_and_ema_of_one_process(run, tmp_path):
    train(tmp_path / "one", TOY, "train.steps=20").ok()
    for limit in ("0.001", "null"):
        train(run, TOY, "train.steps=20", FSDP, "distributed.replicas=2", f"run.time_limit={limit}", processes=4).ok()
    assert_close(run, tmp_path / "one")
    assert len(list(run.glob("checkpoints/step-20/*.safetensors"))) == 2
    train(tmp_path / "three", TOY, FSDP, "distributed.replicas=2", processes=3).refused("distributed.replicas")


@pytest.mark.slow
@pytest.mark.parametrize("task", [algorithms.SingleGAN, large.SingleUnfreezing])
def test_phases_and_unfreezing_work_under_the_bf16_policy(task, run, tmp_path):
    train(tmp_path / "plain", *words(task)).ok()
    train(run, *words(task, FSDP, "train.precision=bf16", "train.micro_batch_size=4"), processes=2).ok()
    assert curve(run, "val/loss") == pytest.approx(curve(tmp_path / "plain", "val/loss"), rel=0.05)
    first, last = build_task(load_config([run / "config.yaml"])).state_dict(), load_task(run).state_dict()
    assert all((first[key] != last[key]).any() for key in first)
    assert {each.dtype for each in load_file(run / "model.safetensors").values()} == {torch.float32}
    assert task is algorithms.SingleGAN or set(curve(run, "train/bytes")) == {2}


@pytest.mark.slow
def test_recomputing_updates_buffers_once_and_changes_no_weight(tmp_path):
    for flag in ("true", "false"):
        found = here(tmp_path / flag, idioms.Normed, f"distributed.activation_checkpointing={flag}")
        assert found["metrics"]["val/updates"] == STEPS
    assert outcome(tmp_path / "true") == outcome(tmp_path / "false")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("idiom", "told"),
    [
        (idioms.Penalty, "takes a gradient itself"),
        (idioms.Outside, "outside the task's forward and evaluate"),
        (idioms.LaterModule, "was added during training"),
    ],
)
def test_what_fsdp_cannot_do_is_refused_by_name(idiom, told, run):
    train(run, *words(idiom, "distributed.fsdp=true"), processes=2).refused(told, "FSDP")
    assert run.exists() == (idiom is idioms.LaterModule)  # which had a checkpoint by then


@pytest.mark.slow
@pytest.mark.parametrize("idiom", [idioms.Unfreezing, idioms.Scheduler, idioms.ExtraState])
def test_idioms_hold_under_fsdp(idiom, run):
    for limit in ("0.001", "null"):
        train(run, *words(idiom, "distributed.fsdp=true", f"run.time_limit={limit}"), processes=2).ok()
    assert_like_a_plain_loop(run)


@pytest.mark.slow
def test_fsdp_matches_the_plain_loop_with_half_of_the_state_on_each_rank(plain, run, tmp_path):
    settings = ["distributed.fsdp=true", "distributed.activation_checkpointing=true", "train.micro_batch_size=16"]
    train(run, TOY, *settings, f"task.notes={tmp_path}", processes=2).ok()
    assert_plain(run, plain)
    train(tmp_path / "ddp", TOY, processes=2).ok()
    assert_close(run, tmp_path / "ddp")
    assert [noted(tmp_path, "held", rank)[-1] for rank in (0, 1)] == [[summary(run)["params"] / 2] * 2] * 2


@pytest.mark.slow
def test_a_checkpoint_moves_between_fsdp_ddp_and_one_process(plain, run):
    for processes, fsdp in [(2, True), (1, False), (2, True), (3, True), (2, False)]:
        train(run, TOY, f"distributed.fsdp={fsdp}", "run.time_limit=0.001", processes=processes).ok()
    train(run, TOY, "distributed.fsdp=true", processes=3).ok()
    assert_plain(run, plain)
    assert [json.loads(line)["world_size"] for line in (run / "launches.jsonl").open()] == [2, 1, 2, 3, 2, 3]


@pytest.mark.slow
def test_hsdp_sums_over_its_replicas_once_a_step(run, tmp_path):
    (tmp_path / "count.py").write_text("""
import runpy, sys, torch.distributed as dist
from tests.toy import Toy
calls, all_reduce = [], dist.all_reduce
dist.all_reduce = lambda *args, **options: calls.append(1) or all_reduce(*args, **options)
Toy.before_step = lambda task, done: calls.clear()
Toy.after_step = lambda task, done: sys.stderr.write(f"{len(calls)}\\n" if done else "")
runpy.run_path("train.py", run_name="__main__")
""")
    settings = [TOY, "train.steps=3", FSDP, "distributed.replicas=2", "train.micro_batch_size=4", f"run.dir={run}"]
    counts = script(tmp_path / "count.py", *settings, processes=4).ok().err.split()
    assert set(counts) == {"4"}  # for two blocks, the rest, and the metrics; not for each of four micro-batches
    train(tmp_path / "one", TOY, "train.steps=3").ok()
    assert_close(run, tmp_path / "one")


@pytest.mark.slow
def test_fsdp_on_its_cuda_branch_starts_in_bf16_and_leaves_the_rows_of_evaluate_alone(tmp_path):
    runs = [words(algorithms.Ranked), words(stateful.Collecting)]
    runs = [[*settings, FSDP, f"run.dir={tmp_path / str(number)}"] for number, settings in enumerate(runs)]
    script("tests/support/as_if_cuda.py", "tests/support/many.py", json.dumps(runs), processes=2).ok()
    here(tmp_path / "one", algorithms.Ranked)
    assert_close(tmp_path / "0", tmp_path / "one")
    in_bf16 = [TOY, FSDP, "train.precision=bf16", "train.steps=2", f"run.dir={tmp_path / 'bf16'}"]
    script("tests/support/as_if_cuda.py", "train.py", *in_bf16, processes=2).ok()


@pytest.mark.slow
def test_a_large_model_that_was_loaded_whole_does_not_go_to_the_device_whole(run):
    settings = words(large.NeverMoved, FSDP, f"run.dir={run}")
    as_if_large(
        "train.py", *settings, processes=2, env={"SMALL": "100", "FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}
    ).ok()
    assert_like_a_plain_loop(run)
