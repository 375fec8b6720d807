"""Small offline stand-ins for test_configs.py: a function named as a config gives overrides for it."""


def default(folder):
    return []


# examples: begin


def lm(folder):
    (folder / "text.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(400)))
    return [f"data.path={folder / 'text.txt'}", "train.batch_size=8", "task.sample_length=10"]


speedrun = speedrun_long = lm


def byol(folder):
    return [
        "train.batch_size=16",
        "task.probe_examples=100",
        "model.widths=[4,8]",
        "task.features=16",
        "eval.batch_size=128",
    ]


def flow(folder):
    return [
        "train.batch_size=10",
        "model.width=8",
        "task.size=7",
        "task.samples=2",
        "task.sampling_steps=2",
        "eval.batch_size=128",
    ]


def sac(folder):
    return ["train.batch_size=20", "model.width=16", "task.memory=150", "task.episodes=1"]


def finetune(folder):
    import tokenizers
    import transformers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate(["<|endoftext|>", *letters])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder / "tiny")
    config = transformers.GPT2Config(vocab_size=257, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.set_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "tiny")
    return [f"model.name={folder / 'tiny'}", "optim.lr=1e-3", "task.max_length=96"]


dpo = finetune


def grpo(folder):
    sizes = ["task.prompts=2", "task.group_size=3", "task.max_new_tokens=5", "train.batch_size=4", "task.beta=0.1"]
    (folder / "chat.jinja").write_text("{% for turn in messages %}{{ turn.content }}<|endoftext|>{% endfor %}")
    own = [f"task.reward={__name__}.share_of_letters", f"task.chat_template={folder / 'chat.jinja'}"]
    return [*finetune(folder), *sizes, *own, "data.val_fraction=0.02"]


def share_of_letters(completion, row):
    return sum(letter.isalpha() for letter in completion) / 5


def ppo(folder):
    return ["train.batch_size=20", "task.environments=3", "task.rollout_length=15", "task.epochs=2", "task.episodes=2"]


# examples: end
