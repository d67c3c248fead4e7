"""Keeps code from gaining rights by running in the kernel of another process."""

from typing import Any

from runwright.errors import InvalidInput
from runwright.rights import Rights
from runwright.settings import Settings

StoredRights = dict[str, Any]
"""A process's rights as JSON. In a request, None stands for a person on the page, who takes the
kernel as it is."""


class KernelRights:
    """The rights of the kernels in this process, compared with those of another process."""

    def __init__(self, settings: Settings) -> None:
        self._ours = Rights.of(settings)
        self.stored: StoredRights = self._ours.to_json()

    def differences(self, theirs: StoredRights) -> list[str]:
        """Describe their settings where they differ from ours, as flags."""
        other = Rights.from_json(theirs)
        return [other.describe(name) for name in other.differs_from(self._ours)]

    def match(self, caller: StoredRights) -> bool:
        return caller == self.stored or Rights.from_json(caller) == self._ours

    def has_other_workdir(self, caller: StoredRights | None) -> bool:
        return caller is not None and "workdir" in self._ours.exceeds(Rights.from_json(caller))

    def check(self, caller: StoredRights | None) -> str | None:
        """Refuse a caller whose code would gain rights here. Gives a notice if it has fewer."""
        if caller is None or self.match(caller):
            return None
        allowed = Rights.from_json(caller)
        more = self._ours.exceeds(allowed)
        here = ", ".join(map(self._ours.describe, more or self._ours.differs_from(allowed)))
        cause = f"This notebook's kernel is in another runwright process, which has {here}."
        fix = (
            "Restart the notebook to move the kernel to your server, which drops its variables, "
            "or give both processes the same settings (settings.toml in the home)."
        )
        if more:
            raise InvalidInput(f"{cause} Code would have more rights there than on yours. {fix}")
        return f"{cause} If the cell needs more: {fix}"
