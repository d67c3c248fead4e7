"""Makes an install whole or absent: it is done in a copy, which then takes the folder's place."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from runwright.sandbox.jails.scratch import remove_trees


@asynccontextmanager
async def staged(folder: Path, draft: Path) -> AsyncIterator[None]:
    """Change `draft`, which starts as a copy of `folder`. Only one caller at a time may.

    Its files are hard links, so they may be replaced but not rewritten.
    """
    previous = folder.with_name(f".{folder.name}.previous")
    try:
        await _in_thread(_copy, folder, draft, previous)
        yield
        # No await between these, so only the death of this process can part them.
        with suppress(FileNotFoundError):
            folder.rename(previous)
        draft.rename(folder)
    finally:
        await _in_thread(remove_trees, draft, previous)


def _copy(folder: Path, draft: Path, previous: Path) -> None:
    with suppress(OSError):  # This works only if the folder is missing or empty.
        previous.rename(folder)
    remove_trees(draft, previous)
    if folder.exists():
        shutil.copytree(folder, draft, symlinks=True, copy_function=os.link)
    draft.mkdir(parents=True, exist_ok=True)


async def _in_thread(work: Callable[..., None], *paths: Path) -> None:
    """A thread can't be stopped, so a cancel waits for it: the next install must not meet it."""
    task = asyncio.create_task(asyncio.to_thread(work, *paths))
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
