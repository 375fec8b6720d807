"""Group relative policy optimisation (Shao et al., 2024): a language model learns from a reward that you write."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field

from accelerate_template import Collect, Mean, Rollouts, RunError, UserError, derive_seed, warn
from accelerate_template.chat import losses
from accelerate_template.chat.examples import Example
from accelerate_template.chat.prompts import Prompt, call_reward, find_reward, load_prompts
from accelerate_template.chat.reference import Reference
from accelerate_template.chat.sampling import Request, sample
from accelerate_template.chat.task import ChatTask

NO_SIGNAL = "every group has had equal rewards, so nothing is learnt. Check task.reward, or give partial credit"


def only_the_answer(completion: str, row: dict[str, Any]) -> float:
    """An example of a reward. It is 1 for just the column `answer`, and falls with each character beside it."""
    answer = "" if row["answer"] is None else str(row["answer"])
    if not (answer := re.sub(r"^(-?\d+)\.0+$", r"\1", answer.strip().lower())):  # tables write 42 as 42.0
        raise UserError("the row has no answer")
    said = completion.strip().lower()
    return len(answer) / len(said) if answer in said else 0.0


class GRPO(ChatTask):
    class Config(ChatTask.Config):
        reward: str = Field(description="The dotted name of a function (completion: str, row: dict) -> float.")
        prompts: int = Field(4, ge=1, description="For each rollout.")
        group_size: int = Field(8, ge=2, description="Completions for each prompt.")
        max_new_tokens: int = Field(64, ge=1, description="The most tokens of a completion.")
        temperature: float = Field(1.0, gt=0, description="Of sampling.")
        beta: float = Field(0.0, ge=0, description="The weight of the KL term. With 0 there is no reference model.")
        epochs: int = Field(1, ge=1, description="Passes over each rollout.")
        clip_range: float = Field(0.2, gt=0, description="How far a token's probability may move within a rollout.")
        sample_batch_size: int = Field(64, ge=1, description="Completions that a process samples at once.")
        samples: int = Field(3, ge=0, description="Held-out answers to show at each evaluation.")

    has_signal = False  # some group's rewards have differed

    def build_model(self, **arguments: Any) -> Any:
        model = super().build_model()
        self.reference = Reference(model) if self.settings.beta else None
        return model

    def dataset(self, split: str) -> Any:
        self.reward = find_reward(self.settings.reward)
        prompts = load_prompts(self, split, self.settings.max_new_tokens)
        for prompt in prompts if self.reward is only_the_answer else ():  # so that a row without one shows now
            call_reward(self.reward, "", prompt)
        if split != "train":
            return prompts
        return Rollouts(lambda number: self.collect(prompts, number), self.settings.epochs)

    def collect(self, prompts: list[Prompt], number: int) -> list[dict[str, Any]]:
        """Returns a rollout: a group of completions for each of the next prompts, with their advantages."""
        count, size, seed = self.settings.prompts, self.settings.group_size, self.config.seed
        items = []
        for place in range(number * count, (number + 1) * count):
            epoch, index = divmod(place, len(prompts))
            order = np.random.RandomState(derive_seed(seed, "prompts", epoch)).permutation(len(prompts))
            items += [(prompts[order[index]], derive_seed(seed, "completion", place, turn)) for turn in range(size)]
        results = self.map_shares(self.complete, items, uses_frozen_copies=False)

        rewards = np.reshape([result["reward"] for result in results], (count, size))
        is_varied = np.ptp(rewards, 1) > 0
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
        for result, advantage in zip(results, (advantages * is_varied[:, None]).flat, strict=True):
            result["advantage"] = float(advantage)
        length = np.mean([len(result["log_probs"]) for result in results])
        self.log_metrics(reward=rewards.mean(), length=float(length), equal_groups=1 - is_varied.mean())
        self.has_signal |= bool(is_varied.any())
        if number == 9 and not self.has_signal:
            warn(f"so far, {NO_SIGNAL}")
        return results

    def complete(self, items: Sequence[tuple[Prompt, int | None]]) -> list[dict[str, Any]]:
        """Samples and scores this process's share. Each item is a prompt, and a seed or None for the greedy answer."""
        settings, results = self.settings, []
        for start in range(0, len(items), settings.sample_batch_size):
            some = items[start : start + settings.sample_batch_size]
            requests = [Request(prompt.tokens, seed) for prompt, seed in some]
            completions = sample(self.model, requests, settings.max_new_tokens, self.end_tokens, settings.temperature)
            for (prompt, _), (tokens, log_probs) in zip(some, completions, strict=True):
                reward = call_reward(self.reward, text := self.text_of(tokens), prompt)
                arrays = {"tokens": np.array(prompt.tokens + tokens), "log_probs": np.array(log_probs, np.float32)}
                results.append({**arrays, "text": text, "reward": reward})
        return results

    def collate(self, examples: list[Any]) -> Any:
        if isinstance(examples[0], Prompt):
            return {"prompts": examples}
        all_tokens = sum(len(example["log_probs"]) for example in examples)
        if not self.settings.beta:  # then a completion without an advantage has no gradient, and only counts
            examples = [example for example in examples if example["advantage"]] or examples[:1]
        batch = losses.collate([as_example(example["tokens"], len(example["log_probs"])) for example in examples])
        advantages = np.repeat([example["advantage"] for example in examples], batch["counts"])
        batch["advantages"] = torch.tensor(advantages, dtype=torch.float32)
        batch["old_log_probs"] = torch.tensor(np.concatenate([example["log_probs"] for example in examples]))
        return batch | {"all_tokens": all_tokens}

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        if "prompts" in batch:  # held out, for `evaluate` to answer
            return {"prompts": Collect(batch["prompts"])}
        settings, advantages = self.settings, batch["advantages"]
        if self.reference:
            with self.reference.instead_of(self.model) as reference:
                at_the_start = self.log_probs(batch, reference, settings.temperature)
        log_probs = self.log_probs(batch, self.model, settings.temperature)
        # In one step on a whole rollout the policy is the sampler's, and any gap between them is only rounding.
        is_on_policy = settings.epochs == 1 and self.config.train.batch_size >= settings.prompts * settings.group_size
        ratio = (log_probs - (log_probs.detach() if is_on_policy else batch["old_log_probs"])).exp()
        clipped = ratio.clamp(1 - settings.clip_range, 1 + settings.clip_range)
        loss = -torch.minimum(ratio * advantages, clipped * advantages)
        if not self.reference:
            return {"loss": Mean(loss.sum(), batch["all_tokens"])}
        gap = at_the_start - log_probs
        kl = gap.exp() - gap - 1
        return {"loss": Mean.of(loss + settings.beta * kl), "kl": Mean.of(kl)}

    def evaluate(self, held_out: dict[str, Any]) -> dict[str, Any]:
        prompts = held_out["prompts"]
        results = self.map_shares(self.complete, [(prompt, None) for prompt in prompts], uses_frozen_copies=False)
        shown = [
            f"{self.tokenizer.decode(prompt.tokens[-100:])}[[{result['text']}]] reward {result['reward']:.3g}"
            for prompt, result in zip(prompts[: self.settings.samples], results, strict=False)
        ]
        scores = {"reward": np.mean([result["reward"] for result in results])}
        return scores | ({"samples": "\n\n".join(shown)} if shown else {})

    def after_eval(self, metrics: dict[str, float]) -> None:
        if self.run_info.done == 1 and not self.has_signal:
            raise RunError(NO_SIGNAL)

    def get_extra_state(self) -> bool:
        return self.has_signal

    def set_extra_state(self, state: bool) -> None:
        self.has_signal = state


def as_example(tokens: np.ndarray, completion_length: int) -> Example:
    return Example(tokens, np.arange(len(tokens)) >= len(tokens) - completion_length)
