"""A task that 0.1.0 queued has no profile, but digests of its submitter's tools and policy."""

import hashlib

from runwright.errors import Unavailable
from runwright.settings import Settings
from runwright.tools.service import Tools


def check_legacy_rights(settings: Settings, tools: Tools, user: str, needed: list[str]) -> None:
    """This process must have all of them. The recipe of a digest must not change."""
    entries = [entry for entry in tools.config.entries().values() if entry.admits(user)]
    parts: list[object] = [
        *(entry.model_dump(include={"name", "access", "address"}) for entry in entries),
        *tools.providers.names(user),
    ]
    policy = [sorted(settings.allow_tools), sorted(settings.deny_tools), settings.read_only]
    parts += [policy] if any(policy) else []
    if set(needed) - {hashlib.sha256(ascii(part).encode()).hexdigest()[:32] for part in parts}:
        raise Unavailable(
            "It was queued with other MCP servers, providers or tool policy. Start a process with "
            "those, or cancel it and submit it again."
        )
