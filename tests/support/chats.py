"""Tiny chat models, and small templates in the styles of well-known families."""

import json

import tokenizers
import torch
import transformers

from accelerate_template import load_config
from accelerate_template.chat.examples import marked
from accelerate_template.readers.records import Record
from accelerate_template.task import build_task

CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
TEMPLATES = {
    "llama": (
        "<s>{% for m in messages %}<head>{{ m.role }}</head>\n\n{{ m.content | trim }}" + CALLS + "<eot>{% endfor %}"
        "{% if add_generation_prompt %}<head>assistant</head>\n\n{% endif %}"
    ),
    "qwen": (
        "{% if tools %}<start>system\n{{ tools | tojson }}<end>\n{% endif %}"
        "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}" + CALLS + "<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
    ),
    "reasoning": (  # only the last answer keeps its reasoning, or gets an empty one
        "{% for m in messages %}<start>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
        "{{ '' if '</think>' in m.content else '<think></think>' }}{{ m.content }}"
        "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
    ),
    "gemma": (  # no system turn, and another name for the assistant
        "<s>{% for m in messages if m.role != 'system' %}<start>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
        "{{ messages[0].content + ' ' if loop.first and messages[0].role == 'system' }}{{ m.content | trim }}<end>\n"
        "{% endfor %}{% if add_generation_prompt %}<start>model\n{% endif %}"
    ),
    "mistral": (  # no header for the assistant, and the system text moves to the last question
        "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{{ messages[0].content + ' ' if loop.revindex <= 2 and messages[0].role == 'system' }}{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}{% endfor %}"
    ),
    "plain": (  # no special tokens at all
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    ),
}
SPECIAL = ["</s>", "<s>", "<head>", "</head>", "<eot>", "<start>", "<end>"]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": GROUPED,
    "qwen3": GROUPED | {"head_dim": 8, "tie_word_embeddings": True},
    "mistral": GROUPED | {"sliding_window": 8},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "gemma2": GROUPED | {"head_dim": 8, "final_logit_softcapping": 0.5, "attn_logit_softcapping": None},
    "granite": GROUPED | {"logits_scaling": 4.0},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},  # which ignores positions
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2},
}


def tiny_model(folder, style="qwen", architecture="llama", seed=0, **sizes):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate([*SPECIAL, *letters])}
    marks = {"eos_token": "</s>", "bos_token": "<s>", "unk_token": "</s>", "extra_special_tokens": SPECIAL[2:]}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], **marks)
    tokenizer.chat_template = TEMPLATES.get(style)
    tokenizer.save_pretrained(folder)
    settings = {"vocab_size": len(vocabulary), "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        architecture, **settings, **ARCHITECTURES.get(architecture, GROUPED) | sizes
    )
    transformers.set_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    # transformers loads this, but would not save it: a temperature without sampling.
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 6], "temperature": 0.6}')
    return folder


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": each} for number, each in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def sums(count):
    return [chat(f"{n} + 1?", f"{n + 1}" + "!" * (n % 7), *["Sure?", "Yes."] * (n % 3)) for n in range(count)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


FINETUNE = "--config=configs/finetune.yaml"


def settings_for(folder, *more, records=None, **model):
    data = write_lines(folder / "chats.jsonl", records or sums(40))
    base = [f"model.name={tiny_model(folder / 'base', **model)}", f"data.path={data}", "task.sample_length=4"]
    return [*base, "optim.lr=1e-2", "train.steps=8", "train.batch_size=6", "eval.every=4", "log.every=1", *more]


def task_for(folder, *more, **options):
    return build_task(load_config(["configs/finetune.yaml"], settings_for(folder, *more, **options)))


def shown(task, cells):
    rows = task.encoder.read(Record("file", "line", 1, cells))
    return "".join(text for row in rows for text in marked(*task.encoder.encode(row), task.tokenizer))


def pair_shown(task, **cells):
    row = task.encoder.rows.read(Record("file", "line", 1, cells), ["chosen", "rejected"])
    return ["".join(marked(example, task.tokenizer)) for example in task.encoder.encode(row)]


def loss_by_hand(model, tokenizer, records):
    """For templates that only ever add to their text, and end a turn with a mark and a newline."""
    total = count = 0
    for messages in (record["messages"] for record in records):
        tokens = tokenizer.apply_chat_template(messages)["input_ids"]
        labels = [-100] * len(tokens)
        for turn in [number for number, each in enumerate(messages) if each["role"] == "assistant"]:
            first = len(tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"])
            last = len(tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"]) - 1
            labels[first:last] = tokens[first:last]
        own = sum(label != -100 for label in labels)
        total, count = (
            total + own * model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item(),
            count + own,
        )
    return total / count
