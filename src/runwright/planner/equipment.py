"""Which processes may take a queued task: those with the tools and limits of its submitter.

Every editor window has a server of its own on one home. A task must not reach another project's
`files` server, or escape `--read-only`, because that window's process was quicker to take it.
"""

import hashlib

from runwright.settings import Settings
from runwright.tools.service import Tools


def equipment(settings: Settings, tools: Tools, user: str) -> set[str]:
    """Digests, since an entry can hold secrets. Another process needs all of them, or more."""
    entries = [entry for entry in tools.config.entries().values() if entry.admits(user)]
    parts: list[object] = [
        *(entry.model_dump(include={"name", "access", "address"}) for entry in entries),
        *tools.providers.names(user),
    ]
    policy = [sorted(settings.allow_tools), sorted(settings.deny_tools), settings.read_only]
    parts += [policy] if any(policy) else []
    return {hashlib.sha256(ascii(part).encode()).hexdigest()[:32] for part in parts}
