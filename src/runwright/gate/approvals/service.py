"""Lists and answers approvals for a person. No model or guest code can reach this service."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence

from pydantic import ValidationError
from sqlalchemy import Connection

from runwright.clock import now
from runwright.errors import Conflict, InvalidInput, check_page_limit, describe_problems
from runwright.gate.approvals import storage
from runwright.gate.approvals.records import Answered, Approval, Decision, Rule, topic
from runwright.gate.approvals.rules import revoke, rules_of
from runwright.gate.journal import CallRecord, read_calls
from runwright.store.database import Database
from runwright.store.presence import Presence
from runwright.store.tables.tools import tool_calls

MAX_AT_ONCE = 10_000
Scopes = str | Sequence[str] | None
QUIET_SECONDS = 0.1
LONGEST_GATHERING = 2
ENDINGS = {
    "approved": "was approved already",
    "denied": "was denied already",
    "skipped": "was skipped already",
    "expired": "has expired",
    "withdrawn": "was withdrawn, since its work has ended",
}


def decision(**fields: object) -> Decision:
    try:
        return Decision.model_validate(fields)
    except ValidationError as error:
        raise InvalidInput(f"Bad answer: {describe_problems(error)}.") from None


def too_late(approval: Approval) -> str:
    is_answered = approval.state in ("approved", "denied", "skipped")
    via = f" ({approval.answered_via})" if is_answered else ""
    return f"{approval.id} {ENDINGS[approval.state]}{via}."


class Approvals:
    def __init__(
        self,
        db: Database,
        presence: Presence,
        resume_runs: Callable[[], Awaitable[None]],
        save_proposal: Callable[[Connection, Approval], None],
    ) -> None:
        self._db = db
        self._presence = presence
        self._resume_runs = resume_runs
        self._save_proposal = save_proposal

    async def pending(self, user: str, scope: Scopes = None) -> list[Approval]:
        """Lists waiting approvals, oldest first. `scope`, such as `run:ID`, narrows the list."""
        ids = await self.pending_ids(user, scope)
        return [each for each in await self.named(user, ids) if each.state == "pending"]

    async def pending_ids(
        self, user: str, scope: Scopes = None, *, unshown: bool = False
    ) -> list[str]:
        wanted = {scope} if isinstance(scope, str) else set(scope or ())
        return [
            row.id
            for row in await self._current(user)
            if (scope is None or wanted.intersection(row.scopes))
            and not (unshown and row.was_shown)
        ]

    async def gathered(
        self,
        user: str,
        scope: Scopes = None,
        *,
        unshown: bool = False,
        ignored: Collection[str] = (),
    ) -> list[str]:
        """Waits until a call needs approval, and returns the ids of all that come in its burst."""

        async def look() -> list[str]:
            ids = await self.pending_ids(user, scope, unshown=unshown)
            return [each for each in ids if each not in ignored]

        async for _ in self.changes(user):
            ids, count, deadline = await look(), 0, time.monotonic() + LONGEST_GATHERING
            while len(ids) > count and time.monotonic() < deadline:
                await asyncio.sleep(QUIET_SECONDS)
                count, ids = len(ids), await look()
            if ids:
                break
        return ids

    async def settled(self, user: str, ids: Collection[str]) -> None:
        """Returns once none of these is waiting."""
        async for _ in self.changes(user, every=1):
            if set(ids).isdisjoint(await self.pending_ids(user)):
                return

    async def named(self, user: str, ids: Sequence[str]) -> list[Approval]:
        return await self._db.read(storage.named, user, ids) if ids else []

    async def get(self, user: str, approval_id: str) -> Approval:
        await self._current(user)
        if found := await self.named(user, _cleaned([approval_id])):
            return found[0]
        raise storage.not_found(approval_id)

    async def latest(
        self, user: str, limit: int = 100, *, ended: bool = False, before: str | None = None
    ) -> list[Approval]:
        """Lists approvals, newest first. With `ended`, leaves out the pending ones.

        `before` is the id of the last approval on the previous page.
        """
        check_page_limit(limit, MAX_AT_ONCE)
        await self._current(user)
        return await self._db.read(storage.latest, user, limit, ended, before)

    async def calls_of(self, approvals: Sequence[Approval]) -> dict[str, CallRecord]:
        """Returns the calls that approvals have let out, by the ids of those approvals."""
        sent = (a for a in approvals if a.state == "approved" and a.kind in ("call", "repeat"))
        ids = {each.call_id: each.id for each in sent if each.call_id}
        calls = await self._db.read(read_calls, tool_calls.c.id.in_(ids)) if ids else {}
        return {ids[call_id]: call for call_id, call in calls.items()}

    def changes(self, user: str, every: float = 5) -> AsyncIterator[None]:
        """Yields at once, then when an approval or rule may have changed."""
        return self._db.changes(topic(user), every=every)

    async def mark_shown(self, user: str, ids: Sequence[str]) -> None:
        await self._db.write(storage.mark, user, ids, was_shown=True)

    async def mark_in_dialog(self, user: str, ids: Sequence[str]) -> None:
        await self._db.write(storage.mark, user, ids, dialog_at=now())

    async def answer(
        self, user: str, ids: Sequence[str], given: Decision, via: str, spared: Collection[str] = ()
    ) -> Answered:
        """Answers approvals. The first answer wins, and `Conflict` means that none was waiting.

        `via` says how the answer was given, for the record of calls. A new rule or allowance leaves
        the `spared` calls waiting, since the person has begun another answer to them.
        """

        def store(connection: Connection) -> tuple[Answered, set[str]]:
            result, suspended = storage.answer(connection, user, _cleaned(ids), given, via, spared)
            for each in result.answered:
                if each.is_proposal and each.state == "approved":
                    self._save_proposal(connection, each)
            return result, suspended

        await self._current(user)
        result, suspended = await self._db.write(store)
        if not result.answered:
            raise Conflict(" ".join(map(too_late, result.too_late[:5])))
        if suspended:
            await self._resume_runs()
        return result

    async def close_orphans(self, user: str) -> None:
        """Withdraws the approvals of dead processes, so that the record of calls is complete."""
        await self._current(user)

    async def rules(self, user: str, *, earlier: bool = False) -> list[Rule]:
        """Lists the current rules, or else those of saved tools' earlier versions."""
        return await self._db.read(rules_of, user, earlier)

    async def revoke(self, user: str, ids: Sequence[str]) -> list[Rule]:
        return await self._db.write(revoke, user, _cleaned(ids))

    async def _current(self, user: str) -> list[storage.StoredRow]:
        """What is pending. Nobody watches for deaths and expiry: each reader settles them."""
        rows = await self._db.read(storage.outline, user)
        if orphans := await self._presence.abandoned({row.id: row.process for row in rows}):
            await self._db.write(storage.withdraw_named, user, sorted(orphans))
        pending = [row for row in rows if row.state == "pending" and row.id not in orphans]
        in_time = [row for row in pending if row.expires_at > now()]
        if len(in_time) < len(pending):
            await self._db.write(storage.expire, user)
        return in_time


def _cleaned(ids: Sequence[str]) -> list[str]:
    if not 1 <= len(ids) <= MAX_AT_ONCE:
        raise InvalidInput(f"Give from 1 to {MAX_AT_ONCE:,} ids.")
    return list(dict.fromkeys(str(each).strip().lower() for each in ids))
