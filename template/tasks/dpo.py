"""Direct preference optimisation (Rafailov et al., 2023), on prompts with a chosen and a rejected answer."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from accelerate_template import Mean
from accelerate_template.chat import losses
from accelerate_template.chat.datasets import Pairs, load_pairs
from accelerate_template.chat.reference import Reference
from accelerate_template.chat.task import ChatTask


class DPO(ChatTask):
    class Config(ChatTask.Config):
        chosen: str = Field("chosen", description="The column with the better answers.")
        rejected: str = Field("rejected", description="The column with the worse answers.")
        beta: float = Field(0.1, gt=0, description="A higher one keeps the model nearer to the reference.")
        drop_equal: bool = Field(False, description="Leave out a pair whose answers are equal, instead of refusing it.")

    def build_model(self, **arguments: Any) -> Any:
        model = super().build_model()
        self.reference = Reference(model)
        return model

    def dataset(self, split: str) -> Pairs:
        return load_pairs(self, split, self.settings.chosen, self.settings.rejected, self.settings.drop_equal)

    def collate(self, examples: list[Any]) -> Any:
        """Puts each chosen answer before its rejected one, without padding."""
        return losses.collate([answer for pair in examples for answer in pair])

    def forward(self, batch: dict[str, Any]) -> dict[str, Mean]:
        with self.reference.instead_of(self.model) as reference:
            at_the_start = self.answer_log_probs(batch, reference)
        rewards = self.settings.beta * (self.answer_log_probs(batch, self.model) - at_the_start)
        chosen, rejected = rewards.view(-1, 2).unbind(1)
        margin = chosen - rejected
        return {"loss": Mean.of(-F.logsigmoid(margin)), "accuracy": Mean.of(margin > 0), "margin": Mean.of(margin)}

    def answer_log_probs(self, batch: dict[str, Any], model: Any) -> Tensor:
        """Returns the log-probability of each whole answer."""
        by_answer = self.log_probs(batch, model).split(batch["counts"])
        return torch.stack([of_tokens.sum() for of_tokens in by_answer])
