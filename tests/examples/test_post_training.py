"""DPO, GRPO and PPO, against their formulas on plain padded batches, on any layout, and across a kill."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import train as train_py
from tests.launching import assert_close, curve, outcome, rows, start, summary, train
from tests.support.chats import chat, settings_for, write_lines
from tests.support.launches import FSDP

from accelerate_template import RunError, UserError, evaluate_run, load_config, load_task
from accelerate_template.task import build_task

PAIRS = [{"prompt": f"{n} + 1 =", "chosen": f" {n + 1}", "rejected": " no" * (1 + n % 4)} for n in range(30)]
QUESTIONS = [chat("?" * (1 + n % 5) + str(n)) | {"answer": n} for n in range(10)]
LORA = {"whole": "task.lora_rank=null", "lora": "task.lora_rank=2"}


def dpo(folder, *more, records=PAIRS):
    return ["--config=configs/dpo.yaml", *without_samples(settings_for(folder, *more, records=records))]


def grpo(folder, *more):
    sizes = ["task.prompts=3", "task.group_size=4", "task.max_new_tokens=5", "task.epochs=2", "train.batch_size=5"]
    own = [*sizes, "train.rollouts=3", "task.beta=0.1", "task.reward=tests.support.rewards.letters", "optim.lr=1e-3"]
    return ["--config=configs/grpo.yaml", *without_samples(settings_for(folder, *own, *more, records=QUESTIONS))]


def without_samples(settings):
    return [setting for setting in settings if not setting.startswith("task.sample_length")]


def config_of(settings):
    return load_config([settings[0].removeprefix("--config=")], settings[1:])


def here(run, settings):
    return train_py.train(config_of([*settings, f"run.dir={run}"]))


def moved_from_its_reference(settings):
    task = build_task(config_of(settings))
    reference = copy.deepcopy(task.model)
    with torch.no_grad():
        for weight in trainable(task):
            weight += 0.05 * torch.randn_like(weight)
    return task, reference


def trainable(task):
    return [weight for weight in task.parameters() if weight.requires_grad]


def plain_log_probs(model, tokens, answer_length, temperature=1.0):
    tokens = torch.as_tensor(tokens).long()
    logits = model(input_ids=tokens[None]).logits[0, :-1] / temperature
    return logits.log_softmax(1).gather(1, tokens[1:, None])[-answer_length:, 0]


def assert_same_loss(task, examples, expected):
    total, count = task(task.collate(examples))["loss"]
    assert (total / count).item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-6)
    ours, theirs = (torch.autograd.grad(loss, trainable(task)) for loss in (total / count, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-6)


@pytest.mark.parametrize("weights", LORA)
def test_dpos_loss_and_gradients_are_the_papers(weights, tmp_path):
    task, reference = moved_from_its_reference(dpo(tmp_path, LORA[weights], "task.beta=0.3"))
    pairs, losses = [task.dataset("train")[index] for index in range(6)], []
    for pair in pairs:
        chosen, rejected = (
            (
                plain_log_probs(task.model, tokens, mask.sum())
                - plain_log_probs(reference, tokens, mask.sum()).detach()
            ).sum()
            for tokens, mask, _ in pair
        )
        losses.append(-F.logsigmoid(0.3 * (chosen - rejected)))
    assert_same_loss(task, pairs, torch.stack(losses).mean())


@pytest.mark.slow
@pytest.mark.parametrize("weights", LORA)
def test_dpo_starts_at_ln_2_also_after_fine_tuning_and_learns(weights, run, tmp_path):
    here(tmp_path / "tuned", ["--config=configs/finetune.yaml", *settings_for(tmp_path, LORA[weights])])
    found = here(run, dpo(tmp_path, LORA[weights], f"train.init_from={tmp_path / 'tuned'}"))
    assert curve(run)[0] == pytest.approx(math.log(2), abs=1e-6) and found["metrics"]["val/accuracy"] == 1
    assert evaluate_run(run)["val/margin"] == pytest.approx(found["metrics"]["val/margin"], rel=1e-5)
    task, tuned, tokens = load_task(run), load_task(tmp_path / "tuned"), torch.tensor([[9, 10, 11]])
    with task.reference.instead_of(task.model) as reference:
        torch.testing.assert_close(reference(tokens).logits, tuned.model(tokens).logits)
    if weights == "lora":
        assert found["params"] == sum(weight.numel() for weight in task.reference.parameters())


def test_a_pair_that_is_equal_after_cutting_is_named(run, tmp_path, capsys):
    records = [*PAIRS[:5], {"prompt": "a", "chosen": "b" * 30 + "c", "rejected": "b" * 30 + "d"}]
    with pytest.raises(UserError, match="chats.jsonl, line 6: the two answers are equal"):
        here(run, dpo(tmp_path, "task.max_length=24", records=records))
    here(
        run,
        dpo(
            tmp_path,
            "task.max_length=24",
            "task.drop_equal=true",
            "train.steps=1",
            "data.val_fraction=0.5",
            records=records,
        ),
    )
    assert "train 3, val 2" in capsys.readouterr().out


@pytest.mark.parametrize(("weights", "beta"), [("whole", 0.2), ("lora", 0.2), ("lora", 0)])
def test_grpos_loss_and_gradients_are_the_papers_as_a_mean_over_tokens(weights, beta, tmp_path):
    task, reference = moved_from_its_reference(
        grpo(tmp_path, LORA[weights], f"task.beta={beta}", "task.temperature=0.8")
    )
    examples, terms = task.dataset("train").collect(0), []
    rewards = torch.tensor([example["reward"] for example in examples]).view(3, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    assert [example["advantage"] for example in examples] == pytest.approx(advantages.flatten().tolist(), abs=1e-4)
    examples[1]["advantage"] = 0.0
    for example in examples:
        example["log_probs"] += np.linspace(-0.4, 0.4, len(example["log_probs"]), dtype=np.float32)  # so that some clip
        now, first = (
            plain_log_probs(model, example["tokens"], len(example["log_probs"]), 0.8)
            for model in (task.model, reference)
        )
        ratio, gap = (now - torch.tensor(example["log_probs"])).exp(), first.detach() - now
        gain = torch.minimum(ratio * example["advantage"], ratio.clamp(0.8, 1.2) * example["advantage"])
        terms.append(beta * (gap.exp() - gap - 1) - gain)
    assert_same_loss(task, examples, torch.cat(terms).mean())


@pytest.mark.slow
@pytest.mark.parametrize("weights", LORA)
def test_grpo_samples_the_same_completions_on_any_layout_and_each_process_makes_half(weights, tmp_path):
    held_out = write_lines(tmp_path / "val.jsonl", [row | {"is_held_out": True} for row in QUESTIONS[:3]])
    notes, settings = {}, grpo(tmp_path, LORA[weights], "eval.every=99", f"data.val_path={held_out}")
    for name, processes, layout in [("one", 1, "seed=0"), ("ddp", 2, "distributed.overlap=true"), ("fsdp", 2, FSDP)]:
        (folder := tmp_path / f"{name}-notes").mkdir()
        train(tmp_path / name, *settings, layout, processes=processes, env={"NOTES": str(folder)}).ok()
        notes[name] = [file.read_text().splitlines() for file in sorted(folder.iterdir())]
    for name in ("ddp", "fsdp"):
        assert np.concatenate(np.reshape(notes[name], (2, 3, 6)), 1).flatten().tolist() == notes["one"][0]
        assert_close(tmp_path / name, tmp_path / "one", 1e-3)
    assert "]] reward" in (tmp_path / "fsdp/media/val/samples/step-18.txt").read_text()
    assert evaluate_run(tmp_path / "fsdp")["val/reward"] == summary(tmp_path / "fsdp")["metrics"]["val/reward"]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "fsdp" / "pretrained")


@pytest.mark.slow
def test_dpo_is_the_same_under_fsdp_and_grpo_takes_a_reward_that_is_not_repeatable(run, tmp_path):
    here(run, settings := dpo(tmp_path, "optim.lr=1e-3"))
    train(tmp_path / "fsdp", *settings, FSDP, "train.micro_batch_size=2", processes=2).ok()
    assert curve(tmp_path / "fsdp") == pytest.approx(curve(run), rel=1e-4)
    told = train(tmp_path / "random", *grpo(tmp_path, "task.reward=tests.support.rewards.unrepeatable"), processes=2)
    assert "warning: " not in told.ok().err and len(set(curve(tmp_path / "random", "train/reward"))) == 3


@pytest.mark.parametrize(
    ("reward", "told"),
    [
        ("raising", r"chats.jsonl, line \d+: the reward raised KeyError"),
        ("nothing", r"chats.jsonl, line \d+: the reward must be a finite number, but is None"),
        ("infinite", "but is inf"),
        ("constant", "every group has had equal rewards"),
        ("absent", "task.reward: cannot import"),
    ],
)
def test_a_bad_reward_is_named(reward, told, run, tmp_path):
    with pytest.raises((RunError, UserError), match=told):
        here(run, grpo(tmp_path, f"task.reward=tests.support.rewards.{reward}", "train.rollouts=1"))


def ppo(folder, *more):
    sizes = ["task.environments=3", "task.rollout_length=40", "task.epochs=2", "task.episodes=2", "train.batch_size=50"]
    return ["--config=configs/ppo.yaml", *sizes, "train.rollouts=6", "log.every=1", *more]


def pendulum(folder, *more):
    return ppo(folder, "task.environment=Pendulum-v1", *more)


@pytest.mark.slow
@pytest.mark.parametrize("example", [grpo, ppo, pendulum])
def test_a_kill_in_the_middle_of_a_rollouts_epochs_changes_no_bit(example, run, tmp_path):
    settings = example(tmp_path, "checkpoint.every=4", "train.rollouts=10", "eval.every=99")
    train(tmp_path / "unbroken", *settings, processes=2).ok()
    start(run, *settings, processes=2).reach(run, 10).kill()
    assert summary(run)["status"] == "running"
    assert "continuing from step" in train(run, *settings, processes=2).ok().out
    assert outcome(run) == outcome(tmp_path / "unbroken")


@pytest.mark.slow
def test_ppo_is_the_same_on_any_layout_and_can_change_it(run, tmp_path):
    here(run, settings := pendulum(tmp_path, "train.rollouts=3"))
    here(moved := tmp_path / "moved", [*settings, "run.time_limit=0.001"])
    train(moved, *settings, FSDP, processes=2).ok()
    assert_close(moved, run, 1e-3)


def test_ppos_advantages_are_discounted_sums_that_stop_at_an_episodes_end(tmp_path):
    task, draw = build_task(config_of(ppo(tmp_path, "task.reward_scale=1"))), np.random.RandomState(0)
    state, after, reward = draw.randn(6, 1, 4), draw.randn(6, 1, 4), draw.randn(6, 1)
    is_over, is_cut_off = (np.arange(6)[:, None] == step for step in (1, 3))
    with torch.no_grad():
        found = task.with_advantages(state, np.zeros((6, 1), int), reward, after, is_over, is_over | is_cut_off)
        value, next_value = (task.model.critic(torch.tensor(seen).float()).flatten().numpy() for seen in (state, after))
    errors = reward[:, 0] + 0.99 * next_value * [1, 0, 1, 1, 1, 1] - value
    expected = [errors[step] + 0.99 * 0.95 * errors[step + 1] * (step % 2 == 0) for step in range(5)] + [errors[5]]
    assert found["advantage"][:, 0] == pytest.approx(expected, abs=1e-5)


def test_ppo_leaves_a_rollout_when_the_kl_is_too_high(tmp_path):
    assert here(tmp_path / "free", ppo(tmp_path, "task.target_kl=null"))["step"] == 6 * 2 * 3
    assert here(tmp_path / "held", ppo(tmp_path, "task.target_kl=1e-9"))["step"] == 6 * 2
    assert any("train/return" in row for row in rows(tmp_path / "held"))


def test_adapters_get_their_gradients_after_the_reference_ran_under_autocast(tmp_path):
    task, _ = moved_from_its_reference(dpo(tmp_path, LORA["lora"]))
    with torch.autocast("cpu", torch.bfloat16):
        total, _ = task(task.collate([task.dataset("train")[0]]))["loss"]
    assert all(gradient.any() for gradient in torch.autograd.grad(total, trainable(task)))


def test_an_environment_without_a_time_limit_gets_one(tmp_path):
    task = build_task(config_of(ppo(tmp_path, "task.environment=CliffWalking-v1")))
    task.act = lambda state, noise: 3  # into the wall
    assert task.play_episode(0) == -1000
