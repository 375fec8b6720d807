from collections import Counter

import pytest
import torch

from tests.support.chats import task_for

from accelerate_template import UserError
from accelerate_template.chat.sampling import Request, sample
from accelerate_template.chat.sampling_check import check_sampling

PROMPTS = [[9, 10, 11, 12, 13, 14, 15, 16, 17, 18], [20], [30, 31, 32]]
ENDS = range(0, 263, 5)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt2"])
def test_a_completion_does_not_depend_on_its_batch_and_has_the_models_probabilities(architecture, tmp_path):
    model, batches = task_for(tmp_path, architecture=architecture).model, []
    requests = [Request(prompt, seed) for prompt in PROMPTS for seed in (None, 1, 2, 3)]
    with model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: batches.append(len(inputs[0]))):
        together = sample(model, requests, 9, ENDS, temperature=0.7)
    assert batches == [3, *(sum(len(tokens) > step for tokens, _ in together) for step in range(1, len(batches)))]
    assert len({len(tokens) for tokens, _ in together}) > 2
    for request, (tokens, log_probs) in zip(requests, together, strict=True):
        assert sample(model, [request], 9, ENDS, temperature=0.7)[0].tokens == tokens
        expected = (
            model(torch.tensor([request.prompt + tokens])).logits[0, len(request.prompt) - 1 : -1] / 0.7
        ).log_softmax(1)
        assert log_probs == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=1e-5)
        assert request.seed or expected.argmax(1).tolist() == tokens


def test_tokens_are_drawn_by_their_probabilities(tmp_path):
    model = task_for(tmp_path).model
    drawn = Counter(tokens[0] for tokens, _ in sample(model, [Request([9], seed) for seed in range(4000)], 1, [], 0.03))
    expected = (model(torch.tensor([[9]])).logits[0, 0] / 0.03).softmax(0)
    assert 0.1 < expected.max() < 0.9
    assert [drawn[token] / 4000 for token in range(len(expected))] == pytest.approx(expected.tolist(), abs=0.025)


def test_a_model_without_attention_is_refused(tmp_path):
    with pytest.raises(UserError, match="key-value cache, which mamba"):
        sample(task_for(tmp_path, architecture="mamba").model, [Request([9])], 2, [])


def test_sampling_leaves_out_cudnns_attention_and_the_devices_check_sees_a_wrong_kernel(monkeypatch):
    attend, seen = torch.nn.functional.scaled_dot_product_attention, set()

    def watched(query, *args, **options):
        if query.shape[2] > 1:
            return attend(query, *args, **options)
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(query * factor, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    for factor in (1, 0):
        assert check_sampling(torch.device("cpu"))[0] == bool(factor)
    assert seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()
