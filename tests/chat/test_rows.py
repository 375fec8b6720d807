"""Fine-tuning, DPO and GRPO read rows alike, and cut nothing that has room."""

import csv

import pytest

from template.tasks.grpo import only_the_answer
from tests.support.chats import chat, pair_shown, settings_for, shown, task_for
from tests.support.launches import train_here

from accelerate_template import UserError, load_config
from accelerate_template.chat.examples import marked
from accelerate_template.chat.prompts import call_reward, load_prompts
from accelerate_template.readers.records import Record
from accelerate_template.task import build_task


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def task_of(config, folder, *more, **options):
    settings = [word for word in settings_for(folder, *more, **options) if "sample_length" not in word]
    return build_task(load_config([f"configs/{config}.yaml"], settings))


@pytest.mark.parametrize(("architecture", "limit"), [("llama", 2048), ("bloom", 8192)])
def test_a_chat_is_whole_up_to_the_models_own_limit(architecture, limit, tmp_path):
    task, long = task_for(tmp_path, architecture=architecture), chat("q" * 400, "a" * 500, system="s" * 50)
    (example,) = task.encoder.encode(*task.encoder.read(Record("file", "line", 1, long)))
    assert task.encoder.limit == limit and example.trained.sum() == 501 and not example.was_cut


def test_a_longer_one_loses_its_middle_and_that_is_counted(tmp_path, capsys):
    talk = chat("first?", "x" * 40, "second?", "y" * 9, "last?", "Answer", system="Be kind")
    wordy = chat("Read:" + "z" * 200 + " Who?", "Answer", system="Be kind, and always brief")
    task = task_for(tmp_path, "task.max_length=100", records=[talk, wordy])
    assert shown(task, talk) == shown(task, chat("second?", "y" * 9, "last?", "Answer", system="Be kind"))
    assert shown(task, wordy).startswith("<start>system\nBe kind, and always brief<end>\n<start>user\nRead:z")
    assert shown(task, wordy).endswith("z Who?<end>\n<start>assistant\n[[Answer<end>]]\n")
    whole = len(task.tokenizer.apply_chat_template(wordy["messages"])["input_ids"])
    task.encoder.forget_counts(), task.dataset("train")
    assert f"which takes 2 turns, {whole - 100} tokens of prompts" in capsys.readouterr().out


def test_predict_cuts_only_past_the_limit_and_an_answer_has_a_limit_of_its_own(tmp_path, capsys):
    task, asked = task_for(tmp_path, "task.answer_length=7"), []
    task.generate = lambda prompts, room: asked.append((len(prompts[0]), room)) or [[9] * room]
    for length, expected in [(900, (919, 7)), (3000, (2041, 7))]:
        (tmp_path / "q.csv").write_text(f"prompt\n{'q' * length}\n")
        task.predict(str(tmp_path / "q.csv"), tmp_path / "out.csv")
        assert asked[-1] == expected and ("takes 978 tokens of prompts" in capsys.readouterr().out) == (length > 2048)


def test_each_answer_is_learnt_as_the_model_would_write_it(tmp_path):
    talk = chat("a", "<think>Hm</think>b", "c", "d", "e", "<think>So</think>f")
    task = task_for(tmp_path, style="reasoning", records=[talk, chat("g", "h")])
    texts = ["".join(marked(example, task.tokenizer)) for split in ("train", "val") for example in task.dataset(split)]
    parts = sorted(text.partition("[[")[2] for text in texts)
    assert parts == [f"<think>{rest}<end>]]\n" for rest in ("</think>d", "</think>h", "Hm</think>b", "So</think>f")]
    assert all("</think>" not in text.partition("[[")[0] for text in texts)
    assert sorted(len(task.dataset(split)) for split in ("train", "val")) == [1, 3]


def test_a_weight_may_be_text(tmp_path):
    def weighed(weight):
        return shown(task, {"messages": [turn("user", "a"), turn("assistant", "b", weight=weight)]})

    task = task_for(tmp_path)
    assert weighed("0") == weighed(0) == weighed(False) != weighed("1") == shown(task, chat("a", "b"))
    with pytest.raises(UserError, match="line 1: a turn's weight should be 0 or 1"):
        weighed(0.5)


def test_turns_as_pandas_writes_them_into_a_csv_file(tmp_path):
    task, (question, answer) = task_for(tmp_path), chat("It's?", "b")["messages"]
    expected = shown(task, chat("It's?", "b"))
    assert shown(task, {"messages": str([question, answer])}) == expected
    assert shown(task, {"prompt": str([question]), "response": str([answer])}) == expected
    assert shown(task, {"prompt": "It's?", "response": str([answer])}) == expected
    with pytest.raises(UserError, match="save the data as JSON Lines"):
        shown(task, {"messages": f"[{question}\n {answer}]"})  # from an array


def test_a_preference_is_its_prompt_and_then_its_answer(tmp_path):
    task, system = task_for(tmp_path), turn("system", "s")
    question, good, bad = turn("user", "q"), turn("assistant", "good"), turn("assistant", "bad")
    expected = pair_shown(task, prompt=[question], chosen=[good], rejected=[bad])
    assert pair_shown(task, prompt=[question], chosen=good, rejected=bad) == expected
    assert pair_shown(task, conversations=[{"from": "human", "value": "q"}], chosen=good, rejected="bad") == expected
    with_system = ["<start>system\ns<end>\n" + text for text in expected]
    assert pair_shown(task, prompt=[system, question], chosen=[question, good], rejected=[question, bad]) == with_system
    assert pair_shown(task, system="s", prompt=[question], chosen=[good], rejected=[bad]) == with_system
    call, result = turn("assistant", "call"), turn("tool", "7")
    chosen, _ = pair_shown(task, prompt=[question, call], chosen=[result, good], rejected=[result, bad])
    assert chosen.endswith(
        "user\nq<end>\n<start>assistant\ncall<end>\n<start>tool\n7<end>\n<start>assistant\n[[good<end>]]\n"
    )
    texts = pair_shown(task, chosen="Human: q\n\nAssistant: Sure thing", rejected="Human: q\n\nAssistant: Sorry")
    assert texts == [f"Human: q\n\nAssistant:[[ {answer}</s>]]" for answer in ("Sure thing", "Sorry")]


def test_no_held_out_prompt_is_trained_on_in_any_task(tmp_path):
    records = [{"prompt": f"q{n % 120}", "response": f"a{n}", "chosen": f"a{n}", "rejected": "b"} for n in range(360)]
    held = []
    for config in ("finetune", "dpo", "grpo"):
        task = task_of(config, tmp_path, records=records)
        sides = [
            task.dataset(split) if config != "grpo" else load_prompts(task, split, 4) for split in ("train", "val")
        ]
        firsts = [[item[0] if config == "dpo" else item for item in side] for side in sides]
        train, val = ({task.tokenizer.decode(item.tokens).partition("a")[0] for item in side} for side in firsts)
        assert (len(train), len(val)) == (96, 24) and not train & val
        held.append(val)
    assert held[0] == held[1] == held[2]


@pytest.mark.slow
def test_repeated_pairs_of_coin_flips_do_not_flatter(run, tmp_path):
    flips = [(f"{n * 7919 % 1000:03}", "ab"[:: 1 if hash((n, 1)) % 7 < 3 else -1]) for n in range(100)]
    records = [{"prompt": prompt, "chosen": order[0], "rejected": order[1]} for prompt, order in flips * 4]
    settings = [word for word in settings_for(tmp_path, records=records) if "sample_length" not in word]
    settings += [
        "train.steps=150",
        "train.batch_size=64",
        "task.beta=1",
        "eval.every=999",
        "log.every=10",
        "optim.lr=5e-3",
    ]
    found = train_here(run, *settings, files=["configs/dpo.yaml"])["metrics"]
    assert found["train/accuracy"] > 0.95 and found["val/accuracy"] < 0.5 + 3 * 0.5 / 20**0.5


def test_grpo_reads_and_accounts_as_fine_tuning_does(tmp_path, capsys):
    records = [{"prompt": [turn("user", f"q{n}")], "system": "Be kind", "answer": "a"} for n in range(4)]
    prompt = load_prompts(task := task_of("grpo", tmp_path, records=records), "train", 4)[0]
    assert task.tokenizer.decode(prompt.tokens).startswith("<start>system\nBe kind<end>")
    assert "from prompt, system. Only for the reward: answer" in capsys.readouterr().out
    with pytest.raises(UserError, match="line 5: prompt is missing"):
        task_of("grpo", tmp_path, records=[*records, {"prompt": None, "answer": "a"}]).dataset("train")
    with (tmp_path / "q.csv").open("w") as file:
        csv.writer(file).writerows([["Prompt", "Answer"], ["a", "Luis"], ["b", "Luis"]])
    (prompt,) = load_prompts(task_of("grpo", tmp_path, f"data.path={tmp_path / 'q.csv'}"), "train", 4)
    assert call_reward(only_the_answer, "Luis", prompt) == 1


def test_the_shipped_reward(tmp_path):
    assert only_the_answer("Luis", {"answer": " Luis"}) == only_the_answer("42", {"answer": 42.0}) == 1
    records = [{"prompt": f"q{n}", "answer": None if n == 2 else "a"} for n in range(4)]
    with pytest.raises(UserError, match="line 3: the row has no answer"):
        list(map(task_of("grpo", tmp_path, records=records).dataset, ["train", "val"]))


def test_generated_text_keeps_its_special_tokens_but_the_end_mark(tmp_path):
    task = task_for(tmp_path)
    assert task.text_of(task.tokenizer.encode("<head>0</head><end>")) == "<head>0</head>"
