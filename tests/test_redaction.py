"""The keys here are made up, and are put together from parts so that this file holds none."""

import re

import pytest

from tests.launching import ROOT

from accelerate_template.redaction import HIDDEN, hide_setting, holds_secret

KEY = "9f8a7b6c" + "5d4e3f2a1b0c" * 2 + "9d8e7f6a"


@pytest.mark.parametrize(
    "code",
    [
        'wandb.login(key="KEY")',
        'login("KEY")',
        'os.environ["X_API_KEY"] = "KEY"',
        'os.environ.setdefault("WANDB_API_KEY", "KEY")',
        'token = os.getenv("MY_TOKEN", "KEY")',
        'headers = {"Authorization": "Bearer KEY"}',
        'headers = {"x-api-key": "KEY"}',
        'Client(api_key="KEY")',
        'api_key: str = Field("KEY")',
        "key = 'KEY'",
        "PASSWORD" + " = 'swordfish'",
        'connect("postgres://me:' + 'pw@db/x")',
        'get(url, auth=("me"' + ', "pw"))',
        'URL = "https://host/file?sig=KEY"',
        'load("m", token="hf_' + "aBcD" * 8 + '")',
        'x = "AKIA' + "ABCD" * 4 + '"',
        'x = "sk-proj-KEY"',
        "'''-----BEGIN RSA PRIVATE" + " KEY-----",
        "# password" + ": swordfish",
    ],
)
def test_code_that_holds_a_secret(code):
    assert holds_secret(re.sub(r"\bKEY(?=[\"'])", KEY, code), is_python=True)


@pytest.mark.parametrize(
    "code",
    [
        "secret_bits: 32",
        "hf_llama3_tokenizer = load()",
        'eos_token = "<|endoftext|>"; token = "the"',
        'key = "encoder.layer_11.weight"; sort(key="val_accuracy")',
        'api_key = os.environ["OPENAI_API_KEY"]',
        'headers = {"Authorization": f"Bearer {token}"}',
        'revision = "' + KEY + '"',
        'api_key: str = ""',
        "api_key: null",
    ],
)
def test_code_that_holds_none(code):
    assert not holds_secret(code, is_python=": " not in code or "=" in code)


def test_no_shipped_file_seems_to_hold_one():
    files = [*ROOT.glob("*.py"), *ROOT.glob("template/**/*.py"), *ROOT.glob("configs/*"), ROOT / "pyproject.toml"]
    assert not [file for file in files if holds_secret(file.read_text(), file.suffix == ".py")]


def test_settings_are_hidden_by_their_name_or_their_form():
    public = {"secret_bits": 32, "eos_token": "</s>", "api_key_env": "MY_KEY", "token": "the", "password": None}
    assert hide_setting("task", public) == public
    private = {"api_key": KEY[:3], "inner": {"hf_token": KEY[:4]}, "urls": ["https://me:" + "zq@3@host/a"], "key": KEY}
    expected = {
        "api_key": HIDDEN,
        "inner": {"hf_token": HIDDEN},
        "urls": [f"https://me:{HIDDEN}@host/a"],
        "key": HIDDEN,
    }
    assert hide_setting("task", private) == expected
