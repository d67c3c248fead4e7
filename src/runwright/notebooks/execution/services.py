"""What all notebook sessions of a process share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from runwright.concurrency import TaskSet
from runwright.notebooks.execution.rights import KernelRights
from runwright.operations.service import Operations
from runwright.sandbox.broker import Broker
from runwright.sandbox.service import Sandbox
from runwright.settings import Settings
from runwright.store.database import Database
from runwright.store.presence import Presence


@dataclass(frozen=True)
class Services:
    settings: Settings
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
