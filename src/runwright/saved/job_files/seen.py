"""Remembers what has been exported or applied, so that an export overwrites no other edit."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from runwright.json_values import canonical

FOLDER = "exported"


@dataclass(frozen=True)
class SeenFiles:
    """Keeps an empty file in the home for each content, named by its hash."""

    home: Path
    user: str

    def has(self, content: BaseModel) -> bool:
        return not content.model_dump(exclude_defaults=True) or self._mark(content).exists()

    def add(self, contents: Iterable[BaseModel]) -> None:
        (self.home / FOLDER).mkdir(exist_ok=True)
        for content in contents:
            if not self.has(content):
                self._mark(content).touch()

    def _mark(self, content: BaseModel) -> Path:
        text = self.user + canonical(content.model_dump(mode="json"))
        return self.home / FOLDER / hashlib.sha256(text.encode()).hexdigest()[:32]
