import pytest
import torch

from tests.support.chats import ARCHITECTURES, chat, sums, task_for

from accelerate_template.chat import losses


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_loss_and_gradients_are_those_of_the_plain_padded_forward(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 1)  # so that there are several chunks
    task = task_for(tmp_path, architecture=architecture, records=[*sums(39), chat("no answer")])
    examples = [*task.dataset("train"), *task.dataset("val")]
    total, count = task(task.collate(examples))["loss"]
    ours = torch.autograd.grad(total / count, list(task.parameters()))

    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row).long() for row in rows], True, value)

    tokens, trained = padded([each.tokens for each in examples], 0), padded([each.trained for each in examples], -1)
    plain = task.model(tokens, attention_mask=(trained >= 0).long(), labels=tokens.where(trained > 0, -100)).loss
    assert count == (trained > 0).sum() > 256 and (total / count).item() == pytest.approx(plain.item(), rel=1e-5)
    torch.testing.assert_close(ours, torch.autograd.grad(plain, list(task.parameters())), atol=1e-6, rtol=1e-4)
    assert task.abilities == (architecture not in ("bloom", "mamba"), architecture not in ("gemma2", "granite"))


def test_next_to_no_padding_reaches_the_model(tmp_path):
    task, seen = task_for(tmp_path, f"data.val_path={tmp_path / 'chats.jsonl'}", records=sums(32)), []
    task(batch := task.collate(list(task.dataset("train"))))
    task.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    task(batch)
    assert sum(batch["lengths"]) <= seen[0] < 1.1 * sum(batch["lengths"]) < 0.8 * 32 * max(batch["lengths"])
