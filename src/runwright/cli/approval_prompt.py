"""Asks the person at the terminal to answer pending approvals."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import sys
import termios
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from runwright.app import App
from runwright.concurrency import alongside
from runwright.errors import Conflict, DatabaseDown, InvalidInput
from runwright.work import WorkContext

if TYPE_CHECKING:
    from runwright.gate.approvals.records import Approval

Pause = Callable[[], AbstractContextManager[object]]
"""Keeps other output off the terminal while a question is on it."""

QUICK_SECONDS = 1
# Resets the terminal, since earlier output may have hidden text or turned line wrapping off.
RESET = "\x1b[0m\x1b[?7h\x1b(B\x0f"
KEYS = """\
  y           approve
  y N         also allow the next N calls of the tool in this execution
  a           always allow the tool
  a NAME, …   always allow it while these arguments keep their values
  m KEY=GLOB  always allow it while that argument matches the pattern
  r           the tool only reads: never ask about it again
  k           approve a tool's new version, and keep the rules of the old one
  e           edit the arguments
  n [REASON]  deny
  o           answer one by one
  l           later: leave it waiting"""


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


@contextlib.asynccontextmanager
async def prompting(
    app: App,
    pause: Pause = contextlib.nullcontext,
    *,
    run_id: str | None = None,
    says_notices: bool = True,
) -> AsyncIterator[None]:
    """Prompt for the approvals that the block's work needs, or that the run `run_id` needs.

    Without a terminal, print how to answer them instead. Also print what else the work waits for,
    and the writes whose outcome the person is asked about. A cell prints those notices itself.
    """
    scope = f"run:{run_id}" if run_id else f"command:{secrets.token_hex(8)}"
    work = WorkContext(scope, on_notice=_say if says_notices else None)
    async with alongside(_keep_asking(app, scope, pause)):
        with contextlib.nullcontext() if run_id else work.entered():
            yield
    if run_id:
        with pause(), contextlib.suppress(DatabaseDown):
            await _say_outcome_questions(app, scope)


async def _say_outcome_questions(app: App, scope: str) -> None:
    from runwright.gate.approvals.display import outcome_notice
    from runwright.gate.approvals.records import ABOUT

    for each in await app.approvals.pending(app.settings.user, ABOUT + scope):
        _say(outcome_notice(each.id, each.server, each.tool))


async def _keep_asking(app: App, scope: str, pause: Pause) -> None:
    if not app.tools.may_ask:  # Only a repeat can wait, so a quick command needs no database.
        await asyncio.sleep(QUICK_SECONDS)
    from runwright.gate.approvals import display

    user, seen = app.settings.user, set[str]()
    while True:
        try:
            ids = await app.approvals.gathered(user, scope, ignored=seen)
            if not (waiting := await app.approvals.named(user, ids)):
                continue
            with pause():
                if has_terminal():
                    await TerminalPrompt(app).ask(waiting)
                else:
                    _say(f"{display.summary(waiting)}: {' '.join(ids)}")
                    _say(f"To answer, {display.how_to_answer(app.settings, user)}.")
            seen.update(ids)
        except DatabaseDown:
            await asyncio.sleep(1)


class TerminalPrompt:
    """Shows approvals on the terminal, and stores the person's answers."""

    def __init__(self, app: App) -> None:
        self._approvals = app.approvals
        self._user = app.settings.user

    async def ask(self, waiting: list[Approval]) -> None:
        """Ask about all tool calls together, and then about each other approval in turn."""
        calls = [each for each in waiting if each.kind == "call"]
        for group in [calls, *([each] for each in waiting if each.kind != "call")]:
            await self._ask_until_answered(group)

    async def _ask_until_answered(self, group: list[Approval]) -> None:
        still = await self._approvals.pending_ids(self._user)
        if not (group := [each for each in group if each.id in still]):
            return
        ids = [each.id for each in group]
        await self._approvals.mark_in_dialog(self._user, ids)  # So that no phone rings for them.
        async with (
            alongside(self._converse(group)) as conversation,
            alongside(self._approvals.settled(self._user, ids)) as elsewhere,
        ):
            await asyncio.wait([conversation, elsewhere], return_when=asyncio.FIRST_COMPLETED)
            is_answered_here = conversation.done()
        if not is_answered_here:
            _say("\nNo longer waiting: it was answered elsewhere, or has ended.")
        elif (fields := conversation.result()) == "each":
            for each in group:
                await self._ask_until_answered([each])
        elif isinstance(fields, dict) and not await self._send(ids, fields):
            await self._ask_until_answered(group)

    async def _send(self, ids: list[str], fields: dict[str, Any]) -> bool:
        """Store a decision. Return False if it was invalid and the person should try again."""
        from runwright.gate.approvals import display
        from runwright.gate.approvals.service import decision

        try:
            done = await self._approvals.answer(self._user, ids, decision(**fields), "terminal")
        except InvalidInput as error:
            _say(display.visible(str(error)))
            return isinstance(error, Conflict)
        for rule in done.rules:
            _say(f"Rule {rule.id} allows {display.describe_rule(rule)}.")
        return True

    async def _converse(self, group: list[Approval]) -> dict[str, Any] | str:
        """Show the approvals, and return the fields of a decision, or `each` or `later`."""
        from runwright.gate.approvals import display

        _say(f"{RESET}\n{display.summary(group)}:")
        for each in group:
            _say(display.describe(each))
        while True:
            try:
                if group[0].kind == "question":
                    return await _reply(group[0])
                return await (_choose(group[0]) if group[0].needs_own_answer else _decide(group))
            except InvalidInput as error:
                _say(display.visible(str(error)))
            except EOFError:
                _say("")
                return "later"


async def _decide(group: list[Approval]) -> dict[str, Any] | str:
    from runwright.gate.approvals.forms import parse_arguments, parse_patterns, split_names

    is_one = len(group) == 1
    choices = "[y]es, [n]o, [e]dit" if is_one else "[y]es, [n]o, [o]ne by one"
    choices += ", it only [r]eads" if all(each.may_only_read for each in group) else ""
    if any(each.has_rules_to_keep for each in group):
        choices += ", yes and [k]eep its rules"
    line = await _input(f"Approve{'' if is_one else ' all'}? {choices}, [a]lways, [?] more: ")
    key, _, rest = line.partition(" ")
    match key.lower(), rest.strip():
        case "y" | "yes", count if not count or count.isdecimal():
            return {"next_calls": count or 0}
        case "n" | "no", reason:
            return {"approve": False, "reason": reason or None}
        case "a" | "always", names:
            return {"fixed": split_names(names)} if names else {"always": True}
        case "m" | "match", pattern:
            return {"match": parse_patterns([pattern])}
        case "r" | "reads", "":
            return {"only_reads": True}
        case "k" | "keep", "":
            return {"keep_rules": True}
        case "e" | "edit", "" if is_one:
            changes = parse_arguments(await _input("The arguments to change, as JSON: "))
            return {"arguments": group[0].arguments | changes}
        case "o" | "e" | "edit", "" if not is_one:
            return "each"
        case "l" | "later" | "s" | "skip", "":
            return "later"
    raise InvalidInput(KEYS)


async def _choose(approval: Approval) -> dict[str, Any] | str:
    """Ask about a repeat or an outcome. Only a whole word answers it."""
    from runwright.gate.approvals.forms import CHOICES

    choices = CHOICES[approval.kind]
    labels = {word: choice.label for word, choice in choices.items()}
    if "send" in choices:
        labels["send N"] = "Also send the tool's next N possible repeats in this execution"
    labels["later"] = "Leave it open"
    _say("\n".join(["", *(f"  {word:8} {label}" for word, label in labels.items())]))
    word, _, rest = (await _input("Type your answer as a whole word: ")).partition(" ")
    match word.lower(), rest.strip():
        case "later", "":
            return "later"
        case "send", count if "send" in choices and count.isdecimal():
            return {"next_calls": count}
        case "deny" | "never" as word, reason if word in choices:
            return choices[word].fields | {"reason": reason or None}
        case word, "" if word in choices:
            return choices[word].fields
    raise InvalidInput("That is none of the answers.")


async def _reply(question: Approval) -> dict[str, Any] | str:
    from runwright.gate.approvals.display import on_one_line
    from runwright.gate.approvals.forms import fields_of, reply_from

    match (await _input("Accept? [y]es, [n]o, [l]ater: ")).lower():
        case "n" | "no":
            return {"approve": False}
        case "l" | "later" | "s" | "skip":
            return "later"
        case "y" | "yes":
            typed = {}
            for field in fields_of(question):
                hint = "; ".join(filter(None, [field.description, ", ".join(field.choices)]))
                default = field.default_text and f" [{field.default_text}]"
                label = on_one_line(f"  {field.title} ({hint or field.type}){default}: ")
                typed[field.name] = await _input(label) or field.default_text
            return {"arguments": reply_from(question, typed)}
    raise InvalidInput("Type y, n or l.")


async def confirm(question: str) -> bool:
    with contextlib.suppress(EOFError):
        return (await _input(f"{question} [y]es, [n]o: ")).lower() in ("y", "yes")
    return False


async def _input(prompt: str) -> str:
    """Read a line like `input`, but cancellably. Text typed before the prompt is discarded."""
    loop, terminal, is_ready = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Event()
    termios.tcflush(terminal, termios.TCIFLUSH)
    print(prompt, end="", file=sys.stderr, flush=True)
    loop.add_reader(terminal, is_ready.set)
    try:
        await is_ready.wait()
    finally:
        loop.remove_reader(terminal)
    if not (line := os.read(terminal, 1 << 16)):
        raise EOFError
    return line.decode(sys.stdin.encoding, "replace").strip()


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
