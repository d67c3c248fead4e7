"""A notebook's folders on disk."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workspace:
    """The guest reads all of `root` and writes only `work` and `guest_home`.

    The host must not trust anything in those two. `package.json` and `node_modules` go in `root`.
    """

    root: Path

    @property
    def sources(self) -> Path:
        return self.root / "src"

    @property
    def site_packages(self) -> Path:
        return self.root / "site-packages"

    @property
    def work(self) -> Path:
        return self.root / "work"

    @property
    def guest_home(self) -> Path:
        return self.root / "home"
