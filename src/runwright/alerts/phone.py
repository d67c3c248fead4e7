"""Approval from a phone, through an ntfy server.

A waiting call is published to the person's topic, with buttons. A button publishes its token to a
second topic, to which runwright subscribes, so this machine needs no open port.
"""

import asyncio
import hashlib
import hmac
import json
import logging
from collections.abc import Callable
from urllib.parse import urlsplit

from sqlalchemy import Connection, select

from runwright.alerts.channels import AlertChannel, NotDelivered, check, request
from runwright.concurrency import FaultLog
from runwright.errors import Conflict, InvalidInput, NotFound
from runwright.gate.approvals import display
from runwright.gate.approvals.forms import CHOICES, answer_label
from runwright.gate.approvals.records import Approval, Decision
from runwright.gate.approvals.service import Approvals, too_late
from runwright.gate.redaction import Redactor
from runwright.json_values import JsonObject, canonical
from runwright.store.database import Database
from runwright.store.tables.alerts import announcements

MOST_BYTES = 3000
"""ntfy takes 4,096, but Android's push service cuts a message and its buttons at 4,000."""
SILENCE_SECONDS = 100
"""ntfy sends a line every 45 s, so a longer silence means that the connection is lost."""
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1, 15
LABELS = {
    "keep": "Approve, keep rules",
    "done": "Done already",
    "send": "Send as new",
    "arrived": "It arrived",
    "resend": "Send again",
    "never": "Never send",
}

logger = logging.getLogger(__name__)


class Phone:
    """One user's topic."""

    def __init__(
        self,
        url: str,
        user: str,
        site: str,
        db: Database,
        approvals: Callable[[], Approvals],
        redact: Redactor,
    ) -> None:
        parts = urlsplit(url)
        token = parts.password or parts.username
        self.channel = AlertChannel("phone", "--approve-via", url, self._send)
        self._server = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self._topic = parts.path.strip("/")
        self._answers = f"{self._server}/{self._topic}-answers"
        self._login = {"Authorization": f"Bearer {token}"} if token else {}
        self._user = user
        self._site = site
        self._db = db
        self._approvals = approvals
        self._redact = redact

    async def listen(self) -> None:
        """Applies the buttons that are pressed, and those that ntfy has kept, until cancelled."""
        pause, faults = SHORTEST_PAUSE_SECONDS, FaultLog(logger)
        options = {"params": {"since": "all"}, "headers": self._login, "timeout": SILENCE_SECONDS}
        while True:
            with faults.catching("No answer can come from --approve-via for now"):
                async with request("GET", f"{self._answers}/json", **options) as reply:
                    check(reply)
                    async for line in reply.aiter_lines():
                        await self._take_answer(line)
                        pause = SHORTEST_PAUSE_SECONDS
            await asyncio.sleep(pause)
            pause = min(pause * 2, LONGEST_PAUSE_SECONDS)

    async def _take_answer(self, line: str) -> None:
        """Answers an approval if the line has its token. Anyone may have written to the topic."""
        try:
            approval_id, word, token = json.loads(line)["message"].split()
        except (ValueError, LookupError, TypeError, AttributeError):
            return
        if not (nonce := await self._db.read(self._nonce, approval_id)):
            return
        try:
            approval = await self._approvals().get(self._user, approval_id)
            if not (decision := _buttons(approval).get(word)):
                return
            if hmac.compare_digest(ascii(token), ascii(self._token(approval, nonce, word))):
                await self._approvals().answer(self._user, [approval.id], decision, "phone")
        except (Conflict, NotFound):  # It was answered already.
            return
        except InvalidInput as error:  # Later answers must still be read.
            logger.warning("A phone's answer to %s was refused. %s", approval_id, error)

    async def _send(self, message: JsonObject) -> None:
        """Publishes an approval as it stands now. The outbox has only its id."""
        if "approval_id" not in message:
            await self._headers_of_buttons()
            await self._publish({"title": message["title"], "message": message["body"]})
            return
        try:
            approval = await self._approvals().get(self._user, message["approval_id"])
        except NotFound:
            return
        link = f"{self._site}/approvals?id={approval.id}"
        # A later message with the same `sequence_id` takes the place of the earlier one.
        place = {"sequence_id": approval.id, "click": link}
        if message["has_ended"]:
            ending = " ".join(filter(None, [_ending(approval), answer_label(approval)]))
            quiet = {"title": "No longer waiting", "message": ending, "priority": 1}
            await self._publish(place | quiet)
        elif approval.state == "pending" and (
            nonce := await self._db.read(self._nonce, approval.id)
        ):
            await self._publish(place | await self._question(approval, nonce, link))

    async def _question(self, approval: Approval, nonce: str, link: str) -> JsonObject:
        """Builds the message that asks. It has buttons only if it shows all that would be sent."""
        job = (approval.within or "Code").partition("@")[0]
        title = f"{job} needs your answer"
        # ntfy trims white space, so the last line is ours.
        text = f"{display.describe(approval)}\nApproval {approval.id}"
        shown = approval.model_dump(mode="json", include={"arguments", "earlier", "change"})
        if not (buttons := _buttons(approval)):
            obstacle = "It needs a reply that no button can give."
        elif len(text.encode()) > MOST_BYTES:
            obstacle = "Its arguments are too long to show here."
        elif self._redact(shown) != shown:
            obstacle = "Its arguments seem to hold a credential, so they aren't sent here."
        else:
            press: JsonObject = {
                "action": "http",
                "method": "POST",
                "url": self._answers,
                "clear": True,
            }
            press["headers"] = await self._headers_of_buttons()
            actions = [
                press
                | {"label": LABELS.get(word, word.capitalize())}
                | {"body": f"{approval.id} {word} {self._token(approval, nonce, word)}"}
                for word in buttons
            ]
            return {"title": title, "message": text, "actions": actions, "priority": 4}
        name = display.on_one_line(approval.name)[:200]
        text = f"{name} {display.STATUS[approval.kind]}. {obstacle} Answer it at {link}"
        return {"title": title, "message": text, "priority": 4}

    async def _headers_of_buttons(self) -> dict[str, str]:
        """Checks that answers can travel. Buttons get the access token only if they need it."""
        latest = {"poll": "1", "since": "latest"}
        async with request("GET", f"{self._answers}/json", params=latest, headers=self._login) as r:
            if r.status_code in (401, 403):
                raise NotDelivered("may not read TOPIC-answers. Give its token access to that too")
            check(r)
        for login in ({}, self._login):
            headers = login | {"Cache": "no"}
            async with request("POST", self._answers, content="check", headers=headers) as reply:
                if reply.status_code not in (401, 403):
                    check(reply)
                    return login
        raise NotDelivered("may not write to TOPIC-answers. Give its token access to that too")

    async def _publish(self, fields: JsonObject) -> None:
        body = json.dumps({"topic": self._topic, **fields}, ensure_ascii=False)
        async with request("POST", self._server, content=body, headers=self._login) as reply:
            check(reply)

    def _token(self, approval: Approval, nonce: str, word: str) -> str:
        """Derives a button's token, which neither the database nor the address gives alone."""
        key = f"{nonce} {self.channel.url}".encode()
        meaning = canonical({"id": approval.id, "word": word, "arguments": approval.arguments})
        signature = hmac.new(key, meaning.encode(errors="surrogatepass"), hashlib.sha256)
        return signature.hexdigest()[:32]

    def _nonce(self, connection: Connection, approval_id: str) -> str | None:
        query = select(announcements.c.nonce)
        query = query.filter_by(approval_id=approval_id, kind="phone", owner=self._user)
        nonce: str | None = connection.scalar(query)
        return nonce


def _buttons(approval: Approval) -> dict[str, Decision]:
    """Returns the answers that a button can give, each by the word that it sends."""
    if approval.kind != "call":
        return {word: Decision(**c.fields) for word, c in CHOICES.get(approval.kind, {}).items()}
    keep = {"keep": Decision(keep_rules=True)} if approval.has_rules_to_keep else {}
    return {"approve": Decision(), **keep, "deny": Decision(approve=False)}


def _ending(approval: Approval) -> str:
    name = display.on_one_line(approval.name)[:200]
    if approval.state not in ("approved", "denied", "skipped"):
        return f"{name}: {too_late(approval)}"
    edited = ", with edited arguments" if approval.edited is not None else ""
    return f"{name} was {approval.state} ({approval.answered_via}){edited}."
