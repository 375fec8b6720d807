"""The SAC example's return on several seeds, and its updates a second beside Stable-Baselines3's at equal settings."""

import importlib.util
import sys
import time

from .measuring import print_table, python, train

CONFIG, STEPS = "--config=configs/sac.yaml", 1500


def peer_seconds() -> float:
    """Both act once and update once a step, with the same networks, after the same random steps."""
    import torch
    from stable_baselines3 import SAC

    from accelerate_template import load_config

    config = load_config(["configs/sac.yaml"])
    networks = {"net_arch": [config.model["width"]] * config.model["depth"], "activation_fn": torch.nn.GELU}
    agent = SAC(
        "MlpPolicy",
        config.task["environment"],
        learning_rate=config.optim["lr"],
        buffer_size=config.task["memory"],
        learning_starts=config.task["random_steps"],
        batch_size=config.train.batch_size,
        tau=config.task["tau"],
        gamma=config.task["discount"],
        policy_kwargs=networks,
        device="cpu",
    )
    start = time.perf_counter()
    agent.learn(config.task["random_steps"] + STEPS)
    return time.perf_counter() - start


def run(repeats: int, seeds: int = 5) -> None:
    if importlib.util.find_spec("stable_baselines3"):
        rounds = []
        for _ in range(repeats):
            ours = train(CONFIG, f"train.steps={STEPS}")[0]["train_seconds"]
            rounds.append((ours, float(python("-m", "benchmarks.sac"))))
        ours, theirs = (STEPS / min(times) for times in zip(*rounds, strict=True))
        print_table(["updates a second", "Stable-Baselines3", "ratio"], [[ours, theirs, ours / theirs]])
    else:
        print("To compare the speed: pip install stable-baselines3", file=sys.stderr)
    summaries = [train(CONFIG, f"seed={seed}", "eval.every=1000")[0] for seed in range(seeds)]
    rows = [[seed, summary["metrics"]["val/return"], summary["wall_seconds"]] for seed, summary in enumerate(summaries)]
    print_table(["seed", "val/return", "seconds in all"], rows)


if __name__ == "__main__":
    print(peer_seconds())
