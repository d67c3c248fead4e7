"""Serves `job.notify`, by which a saved tool's code tells its own user something.

A notice is an effect, so the gate keeps a replay or a retry from sending it again.
"""

from collections.abc import Callable

from sqlalchemy import Connection

from runwright.alerts import outbox
from runwright.alerts.channels import notification
from runwright.errors import InvalidInput, LimitExceeded, RunwrightError, Unavailable
from runwright.gate.approvals.display import pieces
from runwright.gate.effect import NOTICE, Consent, Effect, Target
from runwright.gate.redaction import Redactor
from runwright.gate.results import Reply
from runwright.rights import Rights
from runwright.sandbox.broker import Broker
from runwright.store.database import Database
from runwright.work import current_scopes, job_of

MOST_CHARACTERS = 1000
MOST_AN_HOUR = 30
NO_ADDRESS = (
    "You have no --notify URL, so the message can't be sent. Store one with "
    "`runwright secrets set RUNWRIGHT_NOTIFY`. On a shared server, only the operator's jobs can "
    "notify."
)


async def send_notice(
    db: Database,
    register: Callable[[Connection], None],
    broker: Broker,
    text: str,
    *,
    has_url: bool,
) -> None:
    """Leaves `text` in the outbox, or raises.

    `register` stores this process's channels. `has_url` says whether one is the user's --notify.
    """
    if not (job := job_of(current_scopes())) or broker.gate is None:
        raise Unavailable("It works only in a saved tool. Print the text instead.")
    if not text.strip():
        raise InvalidInput("Give it some text.")
    if len(text) > MOST_CHARACTERS:
        raise LimitExceeded(f"It takes {MOST_CHARACTERS:,} characters, and got {len(text):,}.")

    def store(connection: Connection, body: str) -> None:
        outbox.lock(connection)
        register(connection)
        if outbox.sent_in_last_hour(connection, broker.user, job) >= MOST_AN_HOUR:
            raise LimitExceeded(f"A job may send {MOST_AN_HOUR} an hour. Put more in each message.")
        message = notification("info", f"{job} says", body, f"/saved/{job}")
        for channel in _channels(connection, broker.user):
            outbox.put(connection, channel, broker.user, message, sender=job)

    async def resolve(effect: Effect, rights: Rights) -> Target:
        async def send() -> Reply:
            await db.write(store, _printable(Redactor(rights.pass_env)(text)))
            return Reply()

        if not has_url:  # A dry run never gets as far as `send`.
            await db.read(_channels, broker.user)
        return Target(*NOTICE, effect.arguments, send)

    # The consent is given in advance, so that nobody is asked.
    result = await broker.gate(
        Effect("notice", *NOTICE, {"text": text}, resolve, consent=Consent())
    )
    if not result["successful"]:
        raise RunwrightError(result["error"])


def _channels(connection: Connection, user: str) -> list[str]:
    """Returns the ids of the user's --notify channels. Raises if no process has any."""
    own = [each.id for each in outbox.registered(connection, "notify") if each.owner == user]
    if outbox.in_use(connection).isdisjoint(own):
        raise Unavailable(NO_ADDRESS)
    return own


def _printable(text: str) -> str:
    """Drops control and direction characters. Those that join emoji and letters are kept."""
    kept = "\t\u200c\u200d\ufe0f\xa0"
    return "".join(piece for piece, is_hidden in pieces(text) if not is_hidden or piece in kept)
