"""What all notebook sessions of a process share: its services and its rights."""

from collections.abc import Callable
from dataclasses import dataclass, field

from runwright.concurrency import TaskSet
from runwright.errors import InvalidInput
from runwright.json_values import JsonObject
from runwright.operations.service import Operations
from runwright.rights import Rights
from runwright.sandbox.broker import Broker
from runwright.sandbox.service import Sandbox
from runwright.settings.notebooks import DocumentSettings
from runwright.store.database import Database
from runwright.store.presence import Presence


class KernelRights:
    """Keeps code from gaining rights by running in this process for another one.

    A caller's rights come as JSON. None stands for a person on the page, who may use any kernel.
    """

    def __init__(self, ours: Rights) -> None:
        self._ours = ours
        self.stored: JsonObject = self._ours.to_json()

    def differences(self, theirs: JsonObject) -> list[str]:
        """Describe their settings where they differ from ours, as flags."""
        other = Rights.from_json(theirs)
        return [other.describe(name) for name in other.differs_from(self._ours)]

    def match(self, caller: JsonObject) -> bool:
        return caller == self.stored or Rights.from_json(caller) == self._ours

    def has_other_workdir(self, caller: JsonObject | None) -> bool:
        return caller is not None and "workdir" in self._ours.exceeds(Rights.from_json(caller))

    def check(self, caller: JsonObject | None) -> str | None:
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


@dataclass(frozen=True)
class Services:
    settings: DocumentSettings
    db: Database
    presence: Presence
    operations: Operations
    sandbox: Sandbox
    broker_for: Callable[[str], Broker]
    rights: KernelRights
    tasks: TaskSet = field(default_factory=TaskSet)
    """Owns the tasks that store outputs and watch disk use."""
    sessions_with_state: set[object] = field(default_factory=set)
    """Keeps a session from being collected once it has worked on its notebook's kernel or files."""
