"""A notebook's folders on disk."""

from dataclasses import dataclass
from pathlib import Path

from runwright.sandbox.python import OWN_VERSION, UserPython


@dataclass(frozen=True)
class Workspace:
    """The folders of one notebook.

    Guests read all of `root`, and write only `work`, `guest_home` and `variables`, so the host must
    not trust anything in those three. `package.json` and `node_modules` go in `root`.
    """

    root: Path

    @property
    def sources(self) -> Path:
        return self.root / "src"

    def site_packages(self, python: UserPython | None) -> Path:
        """Returns the packages' folder for this version of Python, since wheels fit only one."""
        is_other = python and python.version != OWN_VERSION
        return self.root / ("site-packages" + (f"-{python.version}" if python and is_other else ""))

    @property
    def variables(self) -> Path:
        return self.root / "variables"

    @property
    def work(self) -> Path:
        return self.root / "work"

    @property
    def guest_home(self) -> Path:
        return self.root / "home"
