"""Gives code the same working folder and `random` seed again, so that it makes the same writes."""

import asyncio
import hashlib
import json
import secrets
from pathlib import Path

from runwright.errors import Unavailable
from runwright.sandbox.broker import Broker
from runwright.sandbox.jails.scratch import NamedFolder
from runwright.work import current_scopes, innermost


async def random_seed(broker: Broker) -> str | None:
    """Returns a seed that only this code's replays share, or None if it is never replayed."""
    if broker.memory is None:
        return None
    # A key names one call within its run, and is the same in each attempt. Nothing is stored.
    place = await broker.memory.recall("runwright.random_seed")
    return _digest(innermost(current_scopes(), "run"), place)


async def working_folder(
    home: Path, broker: Broker, name: str, *, is_kept: bool = False
) -> NamedFolder:
    """Takes the empty folder that the user's code of that name always has.

    While another call has that one, this call gets a new one, which its replays get too.
    """
    earlier = await broker.memory.recall("runwright.working_folder") if broker.memory else {}
    folder = _take(home, broker.user, earlier.get("value", name))
    if folder:
        folder.is_kept = is_kept and "value" not in earlier
    else:
        name = secrets.token_hex(16)
        if broker.memory and "key" in earlier:
            await broker.memory.keep(earlier["key"], name)
        folder = _take(home, broker.user, name)
        assert folder
    try:
        if any(folder.path.iterdir()):  # A process was killed while it had the folder.
            await asyncio.to_thread(folder.empty)
    except BaseException:
        folder.release()
        raise
    return folder


def _take(home: Path, user: str, name: str) -> NamedFolder | None:
    try:
        return NamedFolder(home / "scratch", _digest(user, name))
    except BlockingIOError:
        return None
    except OSError as error:
        raise Unavailable(
            f"A working folder could not be made: {error}. Check that the home's disk has room."
        ) from error


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
