"""The README's first job."""

import hashlib

from sandbox_py import fetch, job, state


async def main(url: str) -> bool:
    """Tell me when a page changes."""
    digest = hashlib.sha256((await fetch(url)).content).hexdigest()
    has_changed = state.get(url, digest) != digest
    if has_changed:
        await job.notify(f"{url} has changed")
    state[url] = digest
    return has_changed
