"""The folder of each run in a sweep: the one that has its settings already, or a new one that is named for them."""

import glob
import re
from contextlib import suppress
from pathlib import Path

from ..config import Config, flatten
from ..data.checksums import digest
from ..run.changes import FREE
from ..run.files import read_json, read_run
from ..utils import UserError


class Folders:
    def __init__(self, root: Path, configs: list[Config]) -> None:
        self.root = root
        first, *others = (flatten(config.model_dump(mode="json")) for config in configs)
        self.swept = {key for other in others for key in first if other.get(key) != first[key]}
        self.by_settings: dict[str, Path] = {}
        self.existing: set[Path] = set()
        found = sorted(root / name for name in glob.glob("*/", root_dir=root))
        for folder in sorted(found, key=lambda each: read_json(each / "summary.json").get("status") != "finished"):
            with suppress(UserError, OSError):
                self.by_settings.setdefault(self._settings(read_run(folder)[0]), folder)
                self.existing.add(folder)
        self.wanted = {self.by_settings.get(self._settings(config)) for config in configs}

    def choose(self, config: Config, chosen: dict[str, str], swept: list[str]) -> Path:
        if known := self.by_settings.pop(self._settings(config), None):
            return known
        folder = self.root / _name({key: chosen[key] for key in swept})
        if folder in self.wanted or (folder in self.existing and not config.run.allow_changes):
            return self.root / _name(chosen)  # which tells it from the run that has the short name
        return folder

    def _settings(self, config: Config) -> str:
        """What decides the result, and what else this sweep varies."""
        values = flatten(config.model_dump(mode="json"))
        return digest({key: value for key, value in values.items() if key in self.swept or not key.startswith(FREE)})


def _name(chosen: dict[str, str]) -> str:
    name = ",".join(f"{_plain(key)}={_plain(value)}" for key, value in chosen.items())
    return _plain(name, 200) if len(name.encode()) > 200 else name or "run"


def _plain(text: str, length: int = 40) -> str:
    """Fit for a folder's name, in at most about so many bytes, and still different from every other text's."""
    plain = re.sub(r"[^\w.+-]+", "_", text).encode()[-length:].decode(errors="ignore")
    return text if plain == text else f"{plain.strip('_.')}-{digest(text)[:6]}"
