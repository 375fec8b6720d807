"""Records what each launch ran: the command, the code, the packages and the hardware."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from ..utils.files import write_text

SECRET_NAME = r"(?:api[_-]?key|access[_-]?key|secret|password|passwd|credential|(?<![a-z])token(?![a-z_]))"
SECRETS = [
    rf"({SECRET_NAME}\w*[\"']?\s*[=:]\s*[\"'])[^\"'\n]+",
    rf"({SECRET_NAME}\w*(?:=|: ))[\w+/=.-]+(?=\s|$)",
    r"(://[^/\s:@]*:)[^/\s@]+(?=@)",
    r"()\b(?:hf_|ghp_|github_pat_|wandb_v1_|sk-|AKIA)[\w-]{16,}",
]


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search(SECRET_NAME, name, re.IGNORECASE):
            text = text.replace(value, "<redacted>")
    for pattern in SECRETS:
        text = re.sub(pattern, r"\1<redacted>", text, flags=re.IGNORECASE)
    return text


def record_launch(run: Path, command: list[str], layout: dict[str, Any]) -> None:
    log = run / "launches.jsonl"
    earlier = log.read_text().splitlines() if log.exists() else []
    commit, patch = _git("rev-parse", "--verify", "HEAD").strip(), None
    if commit and (diff := _uncommitted()):
        patch = f"launch-{len(earlier) + 1}.patch"
        write_text(run / patch, redact(diff))
    launch = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": [redact(word) for word in command],
        "commit": commit or None,
        "uncommitted": patch,
        **layout,
        "host": platform.node(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpus": os.cpu_count(),
        "python": platform.python_version(),
        "packages": _packages(),
    }
    write_text(log, "\n".join([*earlier, json.dumps(launch)]) + "\n")


def _packages() -> dict[str, str]:
    found = [each.stem for folder in reversed(sys.path) for each in sorted(Path(folder).glob("*-*.dist-info"))]
    return dict(each.rsplit("-", 1) for each in found)


def _uncommitted() -> str:
    """Changes to tracked files, and new code and configs, which is where a new task usually is."""
    new = _git("ls-files", "-z", "--others", "--exclude-standard", "--", "*.py", "configs/*.yaml").split("\0")[:-1]
    added = [_git("diff", "--no-index", "--", os.devnull, name) for name in new[:50]]
    return _git("diff", "HEAD", "--", ".", ":!*.env*", ":!*.pem", ":!*netrc") + "".join(added)


def _git(*arguments: str) -> str:
    try:
        return subprocess.run(["git", *arguments], capture_output=True, timeout=20).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return ""
