"""Soft actor-critic (Haarnoja et al., 2018) in a Gymnasium environment with continuous actions."""

import math
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ..utils import EMA, FreezeParameters
from accelerate_template import Arrays, Mean, Section, Task, UserError, build_optimizer


def make_environment(name: str) -> Any:
    """With flat observations, and actions from -1 to 1."""
    try:
        environment = gymnasium.make(name)
    except gymnasium.error.Error as error:
        raise UserError(f"task.environment: {error}") from None
    if not isinstance(actions := environment.action_space, gymnasium.spaces.Box) or not actions.is_bounded():
        raise UserError(f"task.environment: SAC needs continuous, bounded actions, but {name} has {actions}")
    one = np.ones(actions.shape, actions.dtype)
    return gymnasium.wrappers.FlattenObservation(gymnasium.wrappers.RescaleAction(environment, -one, one))


class Experience:
    """The training data. Before each step it acts once with the current policy, and samples a batch from memory."""

    def __init__(self, task: "SoftActorCritic") -> None:
        self.task, self.environment = task, make_environment(task.settings.environment)
        states, actions = task.assets["states"], task.assets["actions"]
        shapes = {"state": [states], "action": [actions], "reward": [], "after": [states], "goes_on": []}
        self.memory = {name: np.zeros([task.settings.memory, *shape], np.float32) for name, shape in shapes.items()}
        self.steps = 0
        self.state: np.ndarray
        self.begin_episode(task.config.seed, [])

    def __iter__(self) -> Iterator[Arrays]:
        settings, size = self.task.settings, self.task.config.train.batch_size
        while True:
            while self.steps < settings.random_steps:
                self.act(np.random.uniform(-1, 1, self.task.assets["actions"]).astype(np.float32))
            self.act(self.task.choose(self.state, noise=torch.randn(self.task.assets["actions"])))
            rows = np.random.randint(min(self.steps, settings.memory), size=size)
            noise = torch.randn(size, 2, self.task.assets["actions"])  # drawn here, it is the same on any processes
            yield Arrays(**{name: column[rows] for name, column in self.memory.items()}, noise=noise)

    def act(self, action: np.ndarray) -> None:
        after, reward, is_over, is_cut_off, _ = self.environment.step(action)
        for column, value in zip(self.memory.values(), [self.state, action, reward, after, not is_over], strict=True):
            column[self.steps % len(column)] = value
        self.steps, self.state = self.steps + 1, after
        self.actions.append(action)
        if is_over or is_cut_off:
            self.begin_episode(np.random.randint(2**31), [])

    def begin_episode(self, seed: int, actions: list[np.ndarray]) -> None:
        """A seed and the actions so far restore any deterministic environment."""
        self.seed, self.actions, self.state = seed, actions, self.environment.reset(seed=seed)[0]
        for action in actions:
            self.state = self.environment.step(action)[0]

    def state_dict(self) -> dict[str, Any]:
        memory = {name: column[: self.steps] for name, column in self.memory.items()}
        return {"memory": memory, "steps": self.steps, "seed": self.seed, "actions": self.actions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, column in state["memory"].items():
            self.memory[name][: len(column)] = column
        self.steps = state["steps"]
        self.begin_episode(state["seed"], state["actions"])


class Critics(nn.ModuleList):
    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        both = torch.cat([state, action], 1)
        return torch.cat([critic(both) for critic in self], 1).float()


class SoftActorCritic(Task):
    class Config(Section):
        environment: str = Field("Pendulum-v1", description="A Gymnasium environment with continuous actions.")
        discount: float = Field(0.99, ge=0, le=1, description="Of later rewards.")
        tau: float = Field(0.005, gt=0, le=1, description="How far the target critics follow in a step.")
        memory: int = Field(1_000_000, ge=1, description="Transitions in the replay buffer.")
        random_steps: int = Field(100, ge=0, description="Random actions before the first step.")
        episodes: int = Field(10, ge=1, description="In each evaluation.")

    prepared_from = ("task.environment", "task.memory")

    def prepare(self) -> dict[str, Any]:
        environment = make_environment(self.settings.environment)
        return {"states": environment.observation_space.shape[0], "actions": environment.action_space.shape[0]}

    def build_model(self, **arguments: Any) -> Any:
        """`model:` gives the actor and both critics."""
        states, actions, build = self.assets["states"], self.assets["actions"], super().build_model
        self.critics = Critics(build(in_features=states + actions, out_features=1) for _ in range(2))
        self.target = EMA(self.critics, 1 - self.settings.tau)
        self.log_temperature = nn.Parameter(torch.zeros(1))
        return build(in_features=states, out_features=2 * actions)

    def dataset(self, split: str) -> Any:
        return Experience(self) if split == "train" else None  # `evaluate` needs no data

    def optimizers(self) -> Any:
        phases = {"critic": [*self.critics.parameters()], "actor": [*self.model.parameters(), self.log_temperature]}
        return {
            name: build_optimizer(self.config.optim, own, self.config.train.decay_all) for name, own in phases.items()
        }

    def policy(self, state: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """An action, and the log of its density."""
        mean, log_spread = self.model(state).float().chunk(2, -1)
        log_spread = log_spread.clamp(-20, 2)
        unbounded = mean + log_spread.exp() * noise
        log_slope = 2 * (math.log(2) - unbounded - F.softplus(-2 * unbounded))  # of tanh
        return unbounded.tanh(), (-(noise.square() + math.log(2 * math.pi)) / 2 - log_spread - log_slope).sum(-1)

    def forward(self, batch: dict[str, Tensor], phase: str | None = None) -> dict[str, Mean]:
        with FreezeParameters([self.log_temperature]):  # only its own term below may move it
            temperature = self.log_temperature.exp()
        if phase == "critic":  # in which only the critics get gradients
            action, log_density = self.policy(batch["after"], batch["noise"][:, 0])
            future = self.target(batch["after"], action).amin(1) - temperature * log_density
            goal = batch["reward"] + self.settings.discount * batch["goes_on"] * future
            errors = self.critics(batch["state"], batch["action"]) - goal[:, None]
            return {"loss": Mean.of(errors.square())}
        action, log_density = self.policy(batch["state"], batch["noise"][:, 1])
        regret = temperature * log_density - self.critics(batch["state"], action).amin(1)
        entropy = -log_density.detach()
        tuning = self.log_temperature * (entropy + self.assets["actions"])  # towards an entropy of -1 for each action
        return {"loss": Mean.of(regret + tuning), "entropy": Mean.of(entropy)}

    def after_step(self, done: float) -> None:
        self.target.update()

    @torch.no_grad()
    def choose(self, state: np.ndarray, noise: Tensor) -> np.ndarray:
        seen = torch.as_tensor(state, dtype=torch.float32, device=self.device)
        return self.policy(seen, noise.to(self.device))[0].cpu().numpy()

    def evaluate(self) -> dict[str, Any]:
        """The mean return without noise, from the same starts each time."""
        environment, total = make_environment(self.settings.environment), 0.0
        for episode in range(self.settings.episodes):
            state, ends = environment.reset(seed=2**31 + episode)[0], [False]
            while not any(ends):
                state, reward, *ends, _ = environment.step(self.choose(state, noise=torch.zeros(())))
                total += float(reward)
        return {"return": total / self.settings.episodes}
