import csv
import json
import math
import re
import shutil

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from template import muon
from template.models.gpt import GPT
from template.muon import orthogonalise
from template.tasks import lm
from tests import stand_ins
from tests.launching import TOY, curve, outcome, script, start, summary, train

from accelerate_template import load_config, load_task
from accelerate_template.readers.text import Tokenizer
from accelerate_template.task import build_task

NAMES = ("image", "lm", "finetune", "byol", "sac", "flow")


IMAGE, LM, FINETUNE, BYOL, SAC, FLOW = (f"--config=configs/{name}.yaml" for name in NAMES)


def test_images_of_mixed_sizes_and_modes_train_and_a_broken_one_is_named(run, tmp_path):
    for number, mode in enumerate(["RGB", "L", "RGBA", "P", "I;16", "1"] * 4):
        name, shade = ("dark", 0) if number < 12 else ("light", 255)
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        pixels = np.full((10 + number, 40 - number), shade * 257, np.uint16)
        image = Image.fromarray(pixels) if mode == "I;16" else Image.fromarray(pixels.astype(np.uint8)).convert(mode)
        image.save(tmp_path / "images" / name / f"{number}.png")
    settings = [IMAGE, f"data.path={tmp_path / 'images'}", "train.steps=20", "train.batch_size=8"]
    train(run, *settings).ok()
    script("predict.py", run, tmp_path / "images", "--output", tmp_path / "out.csv").ok()
    found = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert len(found) == 24 and all(f"/{row['prediction']}/" in row["file"] for row in found)
    (tmp_path / "images" / "dark" / "torn.png").write_bytes(b"\x89PNG")
    train(tmp_path / "second", *settings).refused("torn.png")


def test_byols_target_trails_the_online_network(run, tmp_path):
    train(run, BYOL, *stand_ins.byol(tmp_path), "train.steps=10").ok()
    task, untrained = load_task(run), build_task(load_config([run / "config.yaml"]))
    first, target, online = (each[0][0].weight for each in (untrained.model, task.target.module, task.model))
    assert 0 < (target - first).norm() < (online - first).norm() / 5 and task.target.updates == 10
    assert summary(run)["metrics"]["val/probe_accuracy"] > 0.3


def test_the_gpt_cannot_see_the_future():
    torch.manual_seed(0)
    model, tokens = GPT(20, width=24, depth=2, heads=2), torch.randint(20, (1, 16))
    for parameter in model.parameters():  # zeros would hide a leak
        torch.nn.init.normal_(parameter, std=0.3)
    for place in range(16):
        changed = tokens.clone()
        changed[0, place] = (changed[0, place] + 1) % 20
        difference = (model(tokens) - model(changed)).abs().amax(-1)[0]
        assert not difference[:place].any() and difference[place:].all()


def test_muons_update_is_near_the_orthogonal_factor():
    matrix = torch.randn(24, 8, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrix) - left @ right, 2) < 0.35


@pytest.mark.slow
def test_lm_evaluates_every_character_but_the_first_and_prints_samples(run, tmp_path):
    text = "12 and 12 make 24?\n" * 9
    (tmp_path / "val.txt").write_text(text)
    result = train(run, LM, *stand_ins.lm(tmp_path), f"data.val_path={tmp_path / 'val.txt'}", "train.steps=20").ok()
    task = load_task(run)
    tokens = torch.tensor(task.tokenizer.encode(text)).long()
    losses = []
    for first in range(0, len(text) - 1, 64):
        window = tokens[first : first + 65]
        losses += torch.nn.functional.cross_entropy(task.model(window[None, :-1])[0], window[1:], reduction="none")
    assert summary(run)["val_count"] == len(text) - 1 and "val/sample:" in result.out
    assert curve(run, "val/loss")[-1] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)
    script("predict.py", run, tmp_path / "val.txt", "--output", tmp_path / "out.csv").ok()
    assert len(list(csv.DictReader((tmp_path / "out.csv").open(newline="")))) == 9


@pytest.mark.slow
def test_lm_runs_as_it_stands_and_takes_a_tokenizer(run, tmp_path):
    stand_ins.finetune(tmp_path)
    train(run, LM, f"task.tokenizer={tmp_path / 'tiny'}", "train.steps=5", "data.val_fraction=0.01").ok()
    shutil.rmtree(tmp_path / "tiny")
    assert load_task(run).tokenizer.size == 257 and curve(run, "val/loss")[-1] < math.log(257)


@pytest.mark.slow
def test_lm_with_muon_streams_and_shards(tmp_path):
    settings = [LM, *stand_ins.lm(tmp_path), "train.steps=6", "data.streaming=true", "data.shuffle_buffer=150"]
    train(tmp_path / "one", *settings).ok()
    train(tmp_path / "two", *settings, "distributed.fsdp=true", processes=2).ok()
    assert curve(tmp_path / "two", "val/loss") == pytest.approx(curve(tmp_path / "one", "val/loss"), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["text", "parquet"])
def test_a_stream_gives_the_same_bits_with_workers(form, tmp_path):
    (data := tmp_path / "data").mkdir()
    text = [f"{n} and {n} make {2 * n}.\n" for n in range(900)]
    if form == "text":
        (data / "0_title.txt").write_text("Title")
        (data / "book.txt").write_text("".join(text), "utf-16")
    else:
        pyarrow.parquet.write_table(pyarrow.table({"text": text}), data / "book.parquet")
    settings = [LM, f"data.path={data}", "data.streaming=true", "train.steps=4", "task.sample_length=0"]
    for workers in (0, 2):
        train(tmp_path / str(workers), *settings, f"data.workers={workers}").ok()
    assert outcome(tmp_path / "0") == outcome(tmp_path / "2") and summary(tmp_path / "0")["val_count"] > 1000
    assert set("".join(text)) <= set(load_task(tmp_path / "0").tokenizer.characters)


def test_characters_outside_the_vocabulary_get_one_note(capsys):
    tokenizer = Tokenizer({"characters": "ab"})
    assert [tokenizer.encode(each).tolist() for each in ("ab", "aя", "ю")] == [[1, 2], [1, 0], [0]]
    assert re.findall("such as '(.)'", capsys.readouterr().out) == ["я"]


def test_only_so_much_of_a_long_text_on_one_line_is_held_out(tmp_path):
    (tmp_path / "long.txt").write_text("one two " * 500_000)
    task = build_task(load_config(["configs/lm.yaml"], [f"data.path={tmp_path / 'long.txt'}"]))
    assert [len(task.dataset(split).tokens) for split in ("train", "val")] == [3_750_000, 250_000]


@pytest.mark.slow
def test_finetuning_lowers_the_loss_that_transformers_computes_for_the_export(run, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    pairs = [{"prompt": f"Spell {n}:", "response": word} for n, word in [(3, " three"), (21, " twenty-one")]]
    (tmp_path / "val.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    train(run, FINETUNE, *stand_ins.finetune(tmp_path), f"data.val_path={tmp_path / 'val.jsonl'}").ok()

    def loss(folder):
        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        total = count = 0
        for pair in pairs:
            prompt, response = (
                tokenizer.encode(pair["prompt"]),
                tokenizer.encode(pair["response"] + tokenizer.eos_token),
            )
            tokens, labels = torch.tensor([prompt + response]), torch.tensor([[-100] * len(prompt) + response])
            total, count = total + model(tokens, labels=labels).loss.item() * len(response), count + len(response)
        return total / count

    assert curve(run, "val/loss")[-1] == pytest.approx(loss(run / "pretrained"), rel=1e-5)
    assert curve(run, "val/loss")[-1] < loss(tmp_path / "tiny") - 0.5
    shutil.rmtree(tmp_path / "tiny")
    script("predict.py", run, tmp_path / "val.jsonl", "--output", tmp_path / "out.csv").ok()
    assert (tmp_path / "out.csv").read_text().startswith("prompt,response,prediction")


@pytest.mark.slow
def test_sac_killed_in_an_episode_ends_with_the_bits_of_an_unbroken_run(run, tmp_path):
    settings = [SAC, *stand_ins.sac(tmp_path), "train.steps=400", "checkpoint.every=70", "log.every=10"]
    train(tmp_path / "unbroken", *settings).ok()
    start(run, *settings).reach(run, 160).kill()
    train(run, *settings).ok()
    resumed_at = json.loads((run / "launches.jsonl").read_text().splitlines()[1])["step"]
    assert resumed_at and (resumed_at + 100) % 200 and outcome(run) == outcome(tmp_path / "unbroken")
    assert json.loads(script("eval.py", run).ok().out)["val/return"] == curve(run, "val/return")[-1]


def test_sacs_policy_has_the_density_that_torch_gives(tmp_path):
    task = build_task(load_config(["configs/sac.yaml"], ["task.environment=MountainCarContinuous-v0"]))
    state, noise = torch.randn(5, 2), torch.randn(5, 1)
    mean, log_spread = task.model(state).chunk(2, 1)
    squashed = torch.distributions.TransformedDistribution(
        torch.distributions.Normal(mean, log_spread.exp()), torch.distributions.TanhTransform()
    )
    action, log_density = task.policy(state, noise)
    torch.testing.assert_close(log_density, squashed.log_prob(action)[:, 0], atol=1e-3, rtol=1e-3)
    train(tmp_path / "run", SAC, "task.environment=CartPole-v1").refused("continuous")


@pytest.mark.slow
def test_flow_learns_to_draw_each_class_from_the_model_and_from_the_ema(run, tmp_path):
    for name, colour in [("blue", (0, 0, 255)), ("red", (255, 0, 0))]:
        (tmp_path / "images" / name).mkdir(parents=True)
        for number in range(20):
            Image.new("RGB", (5, 5), colour).save(tmp_path / "images" / name / f"{number}.png")
    settings = ["train.steps=150", "train.batch_size=16", "model.width=16", "optim.lr=1e-2", "task.samples=3"]
    train(run, FLOW, f"data.path={tmp_path / 'images'}", *settings).ok()
    for prefix in ("val", "val_ema"):
        grid = np.asarray(Image.open(run / "media" / prefix / "samples" / "step-150.png"))
        assert grid.shape == (10, 15, 3) and [grid[:5].mean((0, 1)).argmax(), grid[5:].mean((0, 1)).argmax()] == [2, 0]


def test_an_optimizer_without_a_rate_trains(run):
    settings = [TOY, "optim._target_=transformers.optimization.Adafactor", "optim.lr=null"]
    for limit in ("0.001", "null"):
        train(run, *settings, f"run.time_limit={limit}").ok()
    assert curve(run, "val/loss")[-1] < curve(run, "val/loss")[0]


@pytest.mark.slow
def test_a_growing_context_stays_compiled_in_real_numbers(tmp_path):
    task = build_task(
        load_config(["configs/lm.yaml"], [*stand_ins.lm(tmp_path), "task.first_context=8", "model.depth=1"])
    )
    for weight in task.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    graphs, batch = [], list(torch.randint(5, (2, 3, 64)))
    compiled = torch.compile(task, backend=lambda graph, _: graphs.append(graph.code) or graph.forward)
    for step in range(20):
        task.before_step(step / 50)
        torch.testing.assert_close(compiled(batch)["loss"], task(batch)["loss"], rtol=1e-5, atol=1e-4)
    assert 0 < len(graphs) <= 3 and "complex" not in "".join(graphs)


def test_large_logits_are_in_fp32_only_a_chunk_at_a_time(monkeypatch):
    monkeypatch.setattr(lm, "LOGITS_AT_ONCE", 70)
    logits, targets, kept = torch.randn(50, 7).bfloat16().requires_grad_(), torch.randint(7, (50,)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda x: x):
        ours = lm.summed_cross_entropy(logits, targets)
    whole = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum")
    torch.testing.assert_close([ours, torch.autograd.grad(ours, logits)], [whole, torch.autograd.grad(whole, logits)])
    assert kept and sum(tensor.numel() for tensor in kept if tensor.dtype == torch.float32) == 0


def test_muon_takes_matrices_of_one_shape_in_one_call(monkeypatch):
    matrices = [torch.randn(shape, requires_grad=True) for shape in [(6, 4), (4, 6), (6, 4), (6, 4)]]
    alone = [matrix.detach().clone() for matrix in matrices]
    for matrix, twin in zip(matrices, alone, strict=True):
        matrix.grad = twin.grad = torch.randn_like(matrix)
        muon.Muon([twin], 0.1).step()
    shapes, orthogonalise = [], muon.orthogonalise
    monkeypatch.setattr(muon, "orthogonalise", lambda batch: shapes.append(tuple(batch.shape)) or orthogonalise(batch))
    muon.Muon(matrices, 0.1).step()
    torch.testing.assert_close(matrices, alone)
    assert shapes == [(3, 6, 4), (3, 4, 6), (1, 4, 6)]  # a tall batch is turned
