"""Decides which process executes a run.

Processes that offer the same rights share a queue. A run goes to the live process that meets its
needs and withholds the fewest of its rights. If its queue has no process left, another adopts it.
"""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sqlalchemy import Connection, delete, select

from runwright.rights import PROVIDER, Rights
from runwright.runs.records import Run
from runwright.settings.hosts import SecretGrant
from runwright.settings.runs import RunSettings
from runwright.settings.secrets import lookup, stored_secrets
from runwright.store.database import Database, upsert
from runwright.store.presence import Presence
from runwright.store.tables.operations import processes
from runwright.store.tables.runs import workers

Role = Literal["service", "server", "program"]
"""A service is `worker` or `serve --http`. A server ends with its editor or terminal. A program
takes only the runs that it started or waits for."""
OF_PROGRAM = "program-"
"""How the name of a program's queue begins."""
INSTALL_SERVICE = "`runwright service install` keeps one running."


@dataclass(frozen=True)
class Offer:
    """The rights that a process can give to work: its own, less those whose key it lacks."""

    rights: Rights
    role: Role

    @functools.cached_property
    def queue(self) -> str:
        text = json.dumps([self.rights.to_json(), self.role], sort_keys=True)
        name = hashlib.sha256(text.encode()).hexdigest()[:16]
        return OF_PROGRAM + name if self.role == "program" else name

    def withheld(self, rights: Rights, needs: Sequence[str]) -> list[str]:
        """Names the settings in which work with `rights` would get less from this process."""
        lost = rights.usable().exceeds(self.rights)
        return [name for name in lost if name in needs or name not in PROVIDER]


def best_offer(offers: Iterable[Offer], rights: Rights, needs: Sequence[str]) -> Offer | None:
    """Picks the offer that meets `needs` and withholds least. The first one wins a tie."""
    able = [each for each in offers if not rights.unmet_by(each.rights, needs)]
    return min(able, key=lambda each: len(each.withheld(rights, needs)), default=None)


class RunRouter:
    """Publishes this process's offer, and reads those of the others."""

    def __init__(
        self,
        settings: RunSettings,
        rights: Rights,
        db: Database,
        presence: Presence,
        has_key: Callable[[], bool],
    ) -> None:
        self._settings = settings
        self._has_model_key = has_key
        self._rights = self._offered = rights
        self._secrets: object = None
        self._follow_secrets()
        self.own = Offer(self._offered, "program")
        self._takes_runs = settings.serve_runs
        self._user = settings.user
        self._db = db
        self._presence = presence
        self._is_registered = False

    @property
    def rights(self) -> Rights:
        self._follow_secrets()
        return self._rights

    @property
    def has_new_offer(self) -> bool:
        """Whether a key was stored or deleted since `own` was published. A new value is not."""
        self._follow_secrets()
        return self._offered != self.own.rights

    async def register(self, role: Role | None = None) -> None:
        """Lets other processes see what this one offers. A new offer has a new queue."""
        is_stale = self.has_new_offer and self.own.role == "program"
        if role or is_stale or not self._is_registered:
            self.own, self._is_registered = Offer(self._offered, role or self.own.role), True
            await self._db.retrying(self._db.write)(self._store, await self._presence.announce())

    async def unregister(self) -> None:
        if self._is_registered:
            self._is_registered = False
            ours = delete(workers).where(workers.c.id == self._presence.id)
            await self._db.write(lambda connection: connection.execute(ours))

    async def live(self) -> list[Offer]:
        """Returns the offers of the live processes, services first."""
        rows = await self._db.read(lambda connection: connection.execute(select(workers)).all())
        dead = await self._presence.dead_among({row.id for row in rows})
        offers = {Offer(Rights.from_json(r.rights), r.role) for r in rows if r.id not in dead}
        return sorted(offers, key=lambda each: (each.role != "service", each.queue))

    async def serving(self) -> list[Offer]:
        """Returns the offers of the live processes that serve a queue."""
        return [each for each in await self.live() if each.role != "program"]

    async def candidates(self, run: Run | None = None) -> list[Offer]:
        """Returns the offers for a new run: this process's, and others' if it lacks a right."""
        if not self._takes_runs:
            return await self.serving()
        await self.register()
        if run and run.rights:
            is_able = not run.rights.unmet_by(self.own.rights, run.needs)
            if is_able and not self.own.withheld(run.rights, run.needs):
                return [self.own]
        return [self.own, *await self.serving()]

    def should_adopt(self, live: Sequence[Offer], run: Run) -> bool:
        """Says whether this process should try a run that is not on its own queue."""
        if any(each.queue == run.queue and each.role != "program" for each in live):
            return False
        rivals = [each for each in live if each.role != "program" or each.queue == run.queue]
        is_new_firing = run.spec.get("schedule_id") and not run.waiting_for
        yields = is_new_firing and self.own.role != "service"
        ahead = [each for each in rivals if yields and each.role == "service"]
        best = run.rights and best_offer([*ahead, self.own, *rivals], run.rights, run.needs)
        return best in (self.own, None)

    def explain_no_process(self, rights: Rights, needs: Sequence[str]) -> str:
        unmet = ", ".join(map(rights.describe, rights.unmet_by(self.rights, needs)))
        cause = f", since it needs one with {unmet}." if unmet else f". {INSTALL_SERVICE}"
        return (
            f"No running process can serve it{cause} "
            f"Start one with: {rights.worker_command(beside=self.rights)}"
        )

    def _follow_secrets(self) -> None:
        """Works out the rights and the offer anew if the home's secrets have changed."""
        home = self._settings.home
        if (secrets := stored_secrets(home)) is self._secrets:
            return
        has_composio = bool(self._settings.with_secrets().composio_api_key)
        self._secrets = secrets
        self._rights = rights = replace(self._rights, composio_api_key=has_composio)
        grants = ((each, lookup(home, SecretGrant.parse(each).name)) for each in rights.secret)
        self._offered = replace(
            rights,
            secret=tuple(grant for grant, value in grants if value and value.strip()),
            pass_env=tuple(name for name in rights.pass_env if os.environ.get(name, "").strip()),
            openrouter_base_url=rights.openrouter_base_url if self._has_model_key() else None,
        )

    def _store(self, connection: Connection, process_id: str) -> None:
        connection.execute(delete(workers).where(workers.c.id.not_in(select(processes.c.id))))
        offer = {"rights": self.own.rights.to_json(), "role": self.own.role}
        put = upsert(connection, workers).values(id=process_id, owner=self._user, **offer)
        connection.execute(put.on_conflict_do_update(index_elements=["id"], set_=offer))
