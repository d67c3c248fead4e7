"""The changes that make the stored jobs match a folder, and the transaction for them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from runwright.clock import now
from runwright.errors import Conflict
from runwright.gate.approvals.records import Rule, new_id, topic
from runwright.gate.approvals.rules import insert_rule
from runwright.runs.engine.queue import QueueWriter
from runwright.runs.service import Runs
from runwright.saved import storage
from runwright.saved.job_files.records import Applied, JobChange, JobFolder, RuleEntry
from runwright.saved.job_files.stored import read_jobs
from runwright.store.notifications import notify

Step = Callable[[QueueWriter], object]


@dataclass
class ApplyPlan:
    runs: Runs
    user: str
    stored: JobFolder
    """The jobs as they were when the plan was made."""
    with_state: bool
    note_applied: Callable[[], None]
    changes: list[JobChange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    @property
    def preview(self) -> Applied:
        return Applied(changes=self.changes, notes=self.notes, is_applied=False)

    def add(self, change: JobChange, step: Step) -> None:
        self.changes.append(change)
        self.steps.append(step)

    async def apply(self, *, widen: bool) -> Applied:
        """Makes all the changes, or raises. Without `widen`, none may let a job do more."""
        if not widen and (wider := [str(each) for each in self.changes if each.widens]):
            advice = "See all changes with --dry-run, and make them with --yes (widen=True)."
            raise Conflict(
                "\n".join(["Nothing was changed, since this allows more:", *wider, advice])
            )
        if self.steps:
            await self.runs.write_queue(self._write)
        await asyncio.to_thread(self.note_applied)
        return Applied(changes=self.changes, notes=self.notes, is_applied=True)

    def _write(self, queue: QueueWriter) -> None:
        storage.lock(queue.connection, self.user, changes_tools=True)
        if read_jobs(queue.connection, self.user, self.with_state) != self.stored:
            raise Conflict("Your jobs have changed meanwhile, so nothing was applied. Try again.")
        for step in self.steps:
            step(queue)
        notify(queue.connection, topic(self.user))


def as_rule(entry: RuleEntry, within: str | None = None) -> Rule:
    fields = entry.model_dump(exclude={"through", "schedule"})
    return Rule(**fields, id=new_id(), within=within, schedule_id=entry.schedule, created_at=now())


def add_rule(queue: QueueWriter, user: str, tool: str | None, entry: RuleEntry) -> None:
    """Stores a rule for the live versions of its tools."""
    connection, names = queue.connection, [tool, *entry.through] if tool else []
    rule = as_rule(entry, " > ".join(storage.find(connection, user, x).link for x in names) or None)
    insert_rule(connection, user, rule)
