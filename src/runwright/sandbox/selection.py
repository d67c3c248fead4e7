"""Chooses the jail: the first that passes the self-test on this machine."""

import os
import socket
import sys

from runwright.errors import Unavailable
from runwright.sandbox.broker import Broker
from runwright.sandbox.jails import JailBackend, NoJail
from runwright.sandbox.jails.bubblewrap import Bubblewrap
from runwright.sandbox.jails.landlock import Landlock
from runwright.sandbox.jails.running import JailSpec, open_jail
from runwright.sandbox.jails.seatbelt import Seatbelt
from runwright.sandbox.protocol.process import Execution, GuestProcess
from runwright.settings.sandbox import SandboxSettings

TIMEOUT_SECONDS = 30


def platform_jails() -> list[JailBackend]:
    jails: dict[str, list[JailBackend]] = {
        "linux": [Bubblewrap(), Landlock()],
        "darwin": [Seatbelt()],
    }
    return jails.get(sys.platform, [])


async def choose_jail(settings: SandboxSettings) -> JailBackend:
    if settings.sandbox == "none":
        return NoJail()
    problems = []
    for backend in platform_jails():
        if settings.sandbox in ("auto", backend.name):
            if (problem := await self_test(settings, backend)) is None:
                return backend
            problems.append(f"{backend.name}: {problem}")
    causes = " ".join(problems) or f"There is no {settings.sandbox} jail on {sys.platform}."
    raise Unavailable(
        f"No sandbox works here, so no code is run. {causes} RUNWRIGHT_SANDBOX=auto tries each "
        "jail; RUNWRIGHT_SANDBOX=none runs code with no protection at all."
    )


async def self_test(settings: SandboxSettings, backend: JailBackend) -> str | None:
    """Tries to break out of the jail. Returns the problem and its fix, or None if the jail held."""
    try:
        escapes = await _try_to_escape(
            settings.model_copy(update={"allow_network": False}), backend
        )
    except Unavailable as problem:
        return f"{str(problem).rstrip('.')}. {backend.fix}"
    return f"it let guest code {' and '.join(escapes)} outside. {backend.fix}" if escapes else None


async def _try_to_escape(settings: SandboxSettings, backend: JailBackend) -> list[str]:
    jail = open_jail(settings, backend, JailSpec(""))
    process = GuestProcess(jail, {"entry": "self_test"})
    try:
        canary = jail.scratch.root / "canary"
        canary.touch()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            order = {"canary": str(canary), "port": listener.getsockname()[1], "host": os.getpid()}
            execution = Execution(Broker(""), TIMEOUT_SECONDS)
            outcome = await process.run(order, execution)
    finally:
        process.close()
        await jail.aclose()
    if outcome.done is None:
        raise Unavailable(f"the self-test did not finish. {outcome.reason or ''}")
    return list(outcome.done.result)
