import pytest

from tests.launching import TOY, assert_close, curve, outcome, summary, train
from tests.support import algorithms, idioms
from tests.support.launches import FSDP, assert_like_a_plain_loop, here, many, words


def test_a_parameter_that_differs_between_processes_is_named(run):
    assert train(run, *words(idioms.InitFromData), processes=2).ok().err.count("in the parameter model.2.bias") == 1


def test_a_buffer_that_differs_between_processes_is_named(run):
    assert train(run, *words(idioms.Tally), processes=2).ok().err.count("in the buffer seen,") == 1


def unbroken_and_branched(folder, name, settings):
    """A branch from a checkpoint builds everything anew, as a resume does, but can share the launch."""
    first = [*settings, "checkpoint.keep_every=7", f"run.dir={folder / name}"]
    return [first, [*settings, f"run.branch_from={folder / name}/checkpoints/step-7", f"run.dir={folder / name}-again"]]


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [True, False])
def test_both_sums_keep_pytorchs_idioms_and_phases_and_resume_exactly_on_three_processes(overlap, tmp_path):
    tasks = [*idioms.LIKE_A_PLAIN_LOOP, idioms.Reentrant, algorithms.GAN]
    common = [f"distributed.overlap={overlap}", "train.micro_batch_size=2", "eval.every=99", "checkpoint.every=99"]
    runs = [run for task in tasks for run in unbroken_and_branched(tmp_path, task.__name__, words(task, *common))]
    said = many(3, *runs).ok().out
    assert said.count("summed by torch's DDP") == (len(runs) - 2) * overlap
    assert ("because a gradient is sparse" in said and "has a reentrant checkpoint" in said) == overlap
    for task in tasks:
        assert outcome(tmp_path / f"{task.__name__}-again")[0] == outcome(tmp_path / task.__name__)[0], task
    for task in tasks[:-1]:
        assert_like_a_plain_loop(tmp_path / task.__name__)
    here(tmp_path / "one", algorithms.GAN, *common)
    assert_close(tmp_path / "GAN", tmp_path / "one", 1e-7)


@pytest.mark.slow
def test_gradients_in_bf16_stay_near_and_resume_exactly_on_every_path(tmp_path):
    toy = ["task._target_=tests.toy.Toy", "model._target_=tests.toy.Net", "data.path=null"]
    toy += ["train.steps=12", "log.every=1"]
    paths = {"plain": "distributed.overlap=false", "overlap": "distributed.overlap=true", "fsdp": FSDP}
    runs = [[*toy, f"run.dir={tmp_path / 'fp32'}"]]
    for name, setting in paths.items():
        runs += unbroken_and_branched(tmp_path, name, [*toy, setting, "distributed.reduce_dtype=bf16"])
    # A first step always takes the plain sum, so only a branch shows that DDP's own is narrowed.
    origin = f"run.branch_from={tmp_path}/overlap/checkpoints/step-7"
    runs.append([*toy, paths["overlap"], origin, f"run.dir={tmp_path / 'widened'}"])
    assert many(3, *runs).ok().out.count("sent in bf16") == 6
    assert curve(tmp_path / "widened", "grad_norm")[7] != curve(tmp_path / "overlap", "grad_norm")[7]
    exact = curve(tmp_path / "fp32", "grad_norm")
    for name in paths:
        norms = curve(tmp_path / name, "grad_norm")
        assert norms == pytest.approx(exact, rel=2e-2) and norms[1:] != pytest.approx(exact[1:], rel=1e-5)
        assert curve(tmp_path / name)[0] == pytest.approx(curve(tmp_path / "fp32")[0], rel=1e-6)
        assert outcome(tmp_path / f"{name}-again")[0] == outcome(tmp_path / name)[0]


@pytest.mark.slow
def test_a_model_of_several_buckets_overlaps_unasked(run):
    said = train(run, TOY, "model.width=1900", "train.steps=2", "ema.decay=null", processes=2).ok().out
    assert "summed by torch's DDP" in said and summary(run)["params"] > 25 * 2**20 / 4
