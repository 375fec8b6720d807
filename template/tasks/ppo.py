"""Proximal policy optimisation (Schulman et al., 2017) in Gymnasium environments, with either kind of actions."""

import functools
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from pydantic import Field
from torch import Tensor, nn
from torch.distributions import Categorical, Independent, Normal

from accelerate_template import Arrays, Mean, Rollouts, Section, Task, UserError, derive_seed


def make_environment(name: str) -> Any:
    """Returns it with flat observations. Continuous actions are clipped to their bounds."""
    try:
        environment = gymnasium.wrappers.FlattenObservation(gymnasium.make(name))
    except gymnasium.error.Error as error:
        raise UserError(f"task.environment: {error}") from None
    if not (environment.spec and environment.spec.max_episode_steps):  # or a greedy episode might never end
        environment = gymnasium.wrappers.TimeLimit(environment, 1000)
    if not isinstance(actions := environment.action_space, Discrete | Box) or len(actions.shape) > 1:
        raise UserError(f"task.environment: PPO needs a choice or a vector as its action, but {name} has {actions}")
    return gymnasium.wrappers.ClipAction(environment) if isinstance(actions, Box) else environment


class Collector:
    """Plays a rollout. An episode's seed and its actions so far restore any deterministic environment."""

    def __init__(self, task: "PPO") -> None:
        self.task, self.settings = task, task.settings
        seeds = [derive_seed(task.config.seed, "environment", index) for index in range(self.settings.environments)]
        self.episodes = [{"seed": seed, "actions": [], "return": 0.0} for seed in seeds]
        self.environments: Any = None  # this process's share of them
        self.states: np.ndarray

    def __call__(self, number: int) -> Arrays:
        played = self.task.map_shares(functools.partial(self.play, number), range(len(self.episodes)))
        self.episodes = [result.pop("episode") for result in played]
        for score in [score for result in played for score in result.pop("returns")]:
            self.task.log_metrics(**{"return": score})
        rollout = {name: np.concatenate([result[name] for result in played]) for name in played[0]}
        rollout["advantage"] = (rollout["advantage"] - rollout["advantage"].mean()) / (
            rollout["advantage"].std() + 1e-8
        )
        return Arrays(**rollout)

    def play(self, number: int, share: list[int]) -> list[dict[str, Any]]:
        """Steps these environments together. Each has noise of its own, so it plays the same in any share."""
        if not share:
            return []
        task, length = self.task, self.settings.rollout_length
        episodes: list[Any] = [self.episodes[index] for index in share]
        if self.environments is None:
            self.restore(episodes)
        draws = [np.random.RandomState(derive_seed(task.config.seed, "actions", number, index)) for index in share]
        noise = np.stack([task.draw_noise(draw, length) for draw in draws], 1)
        steps, returns = [], [list[float]() for _ in share]
        for step_noise in noise:
            action = task.act(self.states, step_noise)
            after, reward, is_over, is_cut_off, _ = self.environments.step(action)
            steps.append((self.states, action, reward, after, is_over, ends := is_over | is_cut_off))
            for row, episode in enumerate(episodes):
                episode["actions"].append(action[row].tolist())
                episode["return"] += float(reward[row])
                if ends[row]:
                    returns[row].append(episode["return"])
                    episodes[row] = {"seed": derive_seed(episode["seed"]), "actions": [], "return": 0.0}
            seeds = [episode["seed"] for episode in episodes]
            self.states = self.environments.reset(seed=seeds, options={"reset_mask": ends})[0] if ends.any() else after
        columns = task.with_advantages(*map(np.stack, zip(*steps, strict=True)))
        return [
            {"episode": episodes[row], "returns": returns[row], **{name: columns[name][:, row] for name in columns}}
            for row in range(len(share))
        ]

    def restore(self, episodes: list[Any]) -> None:
        makers = [functools.partial(make_environment, self.settings.environment)] * len(episodes)
        self.environments = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode="Disabled")
        self.states = self.environments.reset(seed=[episode["seed"] for episode in episodes])[0]
        for row, (environment, episode) in enumerate(zip(self.environments.envs, episodes, strict=True)):
            for action in episode["actions"]:
                self.states[row] = environment.step(np.array(action, environment.action_space.dtype)[()])[0]

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": self.episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episodes = state["episodes"]


class PPO(Task):
    class Config(Section):
        environment: str = Field("CartPole-v1", description="A Gymnasium environment.")
        environments: int = Field(8, ge=1, description="Copies of it, over all processes.")
        rollout_length: int = Field(128, ge=1, description="Steps of each copy in a rollout.")
        epochs: int = Field(10, ge=1, description="Passes over each rollout.")
        discount: float = Field(0.99, ge=0, le=1, description="Of later rewards.")
        gae_lambda: float = Field(0.95, ge=0, le=1, description="0 trusts the critic, and 1 only the rewards.")
        reward_scale: float = Field(0.1, gt=0, description="Brings returns to a size that the critic learns quickly.")
        clip_range: float = Field(0.2, gt=0, description="How far an action's probability may move within a rollout.")
        target_kl: float | None = Field(0.03, gt=0, description="A step with a higher KL ends its rollout's epochs.")
        value_weight: float = Field(0.5, ge=0, description="Of the critic's loss.")
        entropy_weight: float = Field(0.0, ge=0, description="Of the bonus for exploring.")
        episodes: int = Field(10, ge=1, description="In each evaluation.")

    prepared_from = ("task.environment", "task.environments")

    def prepare(self) -> dict[str, Any]:
        environment = make_environment(self.settings.environment)
        states, actions = environment.observation_space.shape[0], environment.action_space
        if isinstance(actions, Discrete):
            return {"states": states, "actions": int(actions.n), "first_choice": int(actions.start)}
        return {"states": states, "actions": actions.shape[0], "first_choice": None}

    def build_model(self, **arguments: Any) -> Any:
        """`model:` gives the actor and the critic."""
        states, actions, build = self.assets["states"], self.assets["actions"], super().build_model
        self.is_discrete = self.assets["first_choice"] is not None
        self.rollouts = Rollouts(Collector(self), self.settings.epochs)
        model = nn.ModuleDict()
        model["actor"] = build(in_features=states, out_features=actions)
        model["critic"] = build(in_features=states, out_features=1)
        if not self.is_discrete:
            model.log_spread = nn.Parameter(torch.zeros(actions))
        return model

    def dataset(self, split: str) -> Any:
        return self.rollouts if split == "train" else None  # `evaluate` needs no data

    def judge(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the actions' log-probabilities, and the policy's entropy."""
        output = self.model.actor(state).float()
        if self.is_discrete:
            choices = Categorical(logits=output, validate_args=False)
            return choices.log_prob(action - self.assets["first_choice"]), choices.entropy()
        vectors = Independent(Normal(output, self.model.log_spread.float().exp(), validate_args=False), 1)
        return vectors.log_prob(action), vectors.entropy()

    def draw_noise(self, generator: np.random.RandomState, length: int) -> np.ndarray:
        return (generator.gumbel if self.is_discrete else generator.normal)(size=(length, self.assets["actions"]))

    def act(self, states: np.ndarray, noise: np.ndarray) -> np.ndarray:
        output, noise_there = self.model.actor(self.tensor(states)).float(), self.tensor(noise)
        if self.is_discrete:
            return (output + noise_there).argmax(-1).cpu().numpy() + self.assets["first_choice"]
        return (output + self.model.log_spread.exp() * noise_there).cpu().numpy()

    def with_advantages(self, *played: np.ndarray) -> dict[str, np.ndarray]:
        """Takes arrays by step and environment, and adds generalised advantage estimates (Schulman et al., 2016)."""
        (state, action, reward, after, is_over, ends), settings = played, self.settings
        value, next_value = (
            self.model.critic(self.tensor(seen))[..., 0].float().cpu().numpy() for seen in (state, after)
        )
        advantage = reward * settings.reward_scale + settings.discount * ~is_over * next_value - value
        for step in reversed(range(len(advantage) - 1)):
            advantage[step] += settings.discount * settings.gae_lambda * ~ends[step] * advantage[step + 1]
        log_prob = self.judge(self.tensor(state), torch.as_tensor(action, device=self.device))[0].cpu().numpy()
        numbers = {"state": state, "log_prob": log_prob, "advantage": advantage, "goal": advantage + value}
        return {"action": action, **{name: array.astype(np.float32) for name, array in numbers.items()}}

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Mean]:
        settings, advantage = self.settings, batch["advantage"]
        log_prob, entropy = self.judge(batch["state"], batch["action"])
        log_ratio = log_prob - batch["log_prob"]
        ratio = log_ratio.exp()
        gain = torch.minimum(
            ratio * advantage, ratio.clamp(1 - settings.clip_range, 1 + settings.clip_range) * advantage
        )
        value_error = (self.model.critic(batch["state"])[:, 0].float() - batch["goal"]).square()
        loss = settings.value_weight * value_error - gain - settings.entropy_weight * entropy
        return {"loss": Mean.of(loss), "kl": Mean.of(ratio - 1 - log_ratio), "entropy": Mean.of(entropy)}

    def after_step(self, done: float) -> None:
        if self.settings.target_kl and self.run_info.metrics["kl"] > self.settings.target_kl:
            self.rollouts.skip_rest()

    def evaluate(self) -> dict[str, Any]:
        """Returns the mean return without noise, from the same starts each time."""
        returns = self.map_shares(lambda seeds: map(self.play_episode, seeds), range(self.settings.episodes))
        return {"return": np.mean(returns)}

    def play_episode(self, seed: int) -> float:
        environment, total = make_environment(self.settings.environment), 0.0
        state, ends = environment.reset(seed=seed)[0], [False]
        while not any(ends):
            state, reward, *ends, _ = environment.step(self.act(state, np.zeros(())))
            total += float(reward)
        return total

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array.astype(np.float32), device=self.device)
