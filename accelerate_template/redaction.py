"""Tells what is a secret, in a setting or in a file of code, so that no copy of it is made.

A secret is known by its name, such as `api_key`, or by its form, such as the password in a URL.
"""

import functools
import os
import re
from typing import Any

HIDDEN = "<secret>"
TOKEN_OF = "hf|hub|api|auth|access|bearer|bot|git(?:hub|lab)?|gh|oauth|refresh|secret|session|slack|wandb"
KEY_OF = "api|access|secret|private|account|license|wandb|openai"
PASSWORD = "secret|passw(?:or)?d|passphrase|credentials?"
NAME = rf"(?:(?:{KEY_OF})[_-]?key|{PASSWORD}|(?<![a-z])(?:{TOKEN_OF})[_-]?token)"
# Most keys and tokens here are a dict's or a tokenizer's. Under such a name, the value must look like a secret too.
WEAK_NAME = r"(?<![a-z])(?:key|token|auth|authorization|pass|pwd|login)"
MIXED = r"[a-z]\d+[a-z]|\d[a-z]+\d|\d{4}|(?-i:[a-z][A-Z]\w*[a-z][A-Z])"  # unlike layer_3 or conv1
RANDOM = rf"(?=[\w+/=-]*(?:{MIXED}))(?=[\w+/=-]*[a-z])[\w+/=-]{{12,}}"
FORMS = re.compile(
    "|".join(  # the first group that matches stays
        [
            r"(://[^/\s:@]*:)(?![{$%<])[^/\s]+(?=@[\w\[])",
            r"(://)\w{20,}(?=@)",
            r"([?&](?i:[\w-]*(?:token|signature|secret|password|api_?key|credential)|sig|key)=)(?![{$%<])[^&\s\"']{8,}",
            r"(\b(?:Bearer|Basic|Token) )(?=[\w+/=.-]*(?:\d|[a-z][A-Z])|[\w+/=.-]{20})[\w+/=.-]{8,}",
            r"(hooks\.slack\.com/services/|discord\.com/api/webhooks/)[\w/-]{20,}",
            r"()\b(?:hf_|gh[pousr]_|AKIA|ASIA)[A-Za-z0-9]{16,}\b",
            r"()\b(?:github_pat_|wandb_v1_|sk-|sk_live_|glpat-|xox[abprs]-|AIza)(?=[\w-]*[\dA-Z])[\w-]{20,}",
            r"()\beyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]*",
            r"()-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*",
        ]
    )
)
IS = r"""["']?\]?\s*(?::\s*[\w |\[\]]+=|[=:])\s*(?:Field\(\s*(?:default=)?)?[rb]?"""  # from a name to its value
NO_VALUE = r"(?![{$<]|(?-i:[A-Z_]+)[\"'\s]|(?:null|none|true|false)\b)"  # such as the name of a variable
IN_CODE = re.compile(
    "|".join(
        [
            rf"""{NAME}{IS}["']+{NO_VALUE}[^"'\s)\],][^"'\n]{{2,}}["']""",
            rf"""(?:{NAME}|{WEAK_NAME})(?:{IS}|["'], *|\()["']{RANDOM}["']""",
            r"""(?:auth\s*=\s*\w*\(|BasicAuth\(|login\()\s*["'][^"'\n]+["']\s*,\s*["'][^"'\n]+["']""",
            r"""login\([^)\n]*(?:key|token)\s*=\s*["'][^"'\n]{4,}["']""",
        ]
    ),
    re.IGNORECASE,
)
UNQUOTED = re.compile(rf"(?im){NAME} ?[=:] ?{NO_VALUE}[^\s#\"']+ *(?:#|$)|{WEAK_NAME} ?[=:] ?{RANDOM} *(?:#|$)")
HINT = re.compile(  # each of the patterns above has one of these
    "key|token|secret|pass|pwd|cred|auth|login|://|bearer|basic|hf_|gh._|a[ks]ia|_pat|pat-|wandb_|sk[-_]|xox|aiza|eyj"
)
SHORTEST = 6  # characters; a shorter secret is hidden only under its own name, as it may be part of any word
MARK = "@remote"  # the folder in the path of a copy after which its URL follows
COPIES_OF_URLS: set[str] = set()  # the folders that hold such ones
_seen: set[str] = set()  # in this process's settings


def hide_setting(key: str, value: Any) -> Any:
    """Returns a value, or a whole section, without its secrets. From now on `hide` knows them too."""
    if isinstance(value, dict):
        return {name: hide_setting(str(name), inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [hide_setting(key, item) for item in value]
    if not isinstance(value, str) or value in ("", HIDDEN):
        return value
    is_named = re.search(rf"(?i){NAME}s?$", key) and not os.path.exists(value)  # the path of one is none
    if is_named or (re.search(rf"(?i){WEAK_NAME}$", key) and re.fullmatch(RANDOM, value, re.IGNORECASE)):
        _seen.add(value)
        return HIDDEN
    return FORMS.sub(_hide_match, value)


def hide(text: str) -> str:
    """Returns a command or a message without the secrets of the settings, and with URLs for their local copies."""
    for root in list(COPIES_OF_URLS):
        text = re.sub(rf"{re.escape(root)}(?:/\w+)?/{MARK}/([\w+]+)/", r"\1://", text)
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, HIDDEN) if len(secret) >= SHORTEST else text
    return text


def hide_argument(word: str) -> str:
    key, equals, value = word.partition("=")
    return hide(key + equals + hide_setting(key, value)) if value != "null" else word


def holds_secret(code: str, is_python: bool) -> bool:
    has_known = any(secret in code for secret in _seen | _in_environment() if len(secret) >= 8)
    return has_known or has_the_form_of_a_secret(code, is_python)


@functools.lru_cache(256)  # for a process that launches many runs
def has_the_form_of_a_secret(code: str, is_python: bool) -> bool:
    code = "\n".join(_lines_with_a_hint(code))
    plain = "\n".join(re.findall(r"#.*", code)) if is_python else code  # where a value needs no quotes
    return bool(FORMS.search(code) or IN_CODE.search(code) or UNQUOTED.search(plain))


def _lines_with_a_hint(code: str) -> list[str]:
    """Returns them with the line after each. The patterns would take a tenth of a second for a whole project."""
    lines = code.split("\n")
    has_hint = [bool(HINT.search(line)) for line in code.lower().split("\n")]
    return [line for number, line in enumerate(lines) if has_hint[number] or has_hint[number - 1]]


@functools.cache
def _in_environment() -> set[str]:
    return {value for name, value in os.environ.items() if re.search(rf"(?i)({NAME}|_token)$", name)}


def _hide_match(found: re.Match[str]) -> str:
    kept = next(group for group in found.groups() if group is not None)
    _seen.add(found[0].removeprefix(kept))
    return kept + HIDDEN
