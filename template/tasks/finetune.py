"""Fine-tunes a pretrained causal language model on chats, on prompts and responses, or on plain text."""

from typing import Any

from pydantic import Field

from accelerate_template import Mean
from accelerate_template.chat import losses
from accelerate_template.chat.datasets import load_examples
from accelerate_template.chat.examples import Example
from accelerate_template.chat.models import pretrained  # noqa: F401 (configs name it here)
from accelerate_template.chat.task import ChatTask


class FinetuneTask(ChatTask):
    class Config(ChatTask.Config):
        response: str = Field("response", description="The column with the responses.")
        text: str = Field("text", description="The column with plain text, for data without those.")
        samples: int = Field(3, ge=0, description="Held-out prompts to answer at each evaluation.")
        sample_length: int = Field(48, ge=1, description="The most tokens of those answers.")

    shown: list[Example] | None = None  # the examples whose prompts are answered

    def dataset(self, split: str) -> Any:
        examples: Any = load_examples(self, split)
        if split != "train" and self.shown is None:
            some = (examples[index] for index in range(min(len(examples), 10 * self.settings.samples)))
            self.shown = [example for example in some if example.trained.any()][: self.settings.samples]
        return examples

    def example_length(self, example: Any) -> int:
        return len(example.tokens)

    def collate(self, examples: list[Any]) -> Any:
        return losses.collate(examples)

    def forward(self, batch: dict[str, Any]) -> dict[str, Mean]:
        return {"loss": Mean(self.summed_loss(batch), batch["count"])}

    def evaluate(self) -> dict[str, Any]:
        if not self.shown:
            return {}
        limit = self.encoder.limit
        room = min(self.settings.sample_length, limit - limit // 2)
        prompts = [self.encoder.end_of(prompt_of(example), limit - room) for example in self.shown]
        texts = [
            f"{self.tokenizer.decode(prompt[-100:])}[[{self.text_of(answer)}]]"
            for prompt, answer in zip(prompts, self.generate(prompts, room), strict=True)
        ]
        return {"samples": "\n\n".join(texts)}


def prompt_of(example: Example) -> list[int]:
    """Returns what comes before the answer, or of plain text the first half."""
    first = int(example.trained.argmax())
    return example.tokens[: first if first > 1 else (len(example.tokens) + 1) // 2].tolist()
