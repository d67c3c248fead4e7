"""The inbox job and the loader, as an agent would write them."""

STYLES = ("plain", "each", "timed")
HEAD = """
import time
from pathlib import Path
from sandbox_py import {imported}
from sandbox_py.servers import {servers}

def words(text):
    return f"{wording} {{text}}{time}"
"""
INBOX = """
async def main(folder: str) -> None:
    '''Forward each new message.'''
    seen = state.setdefault("seen", [])
    for message in (await mail.inbox(Path(folder).name))["data"]["messages"]:
        if message["id"] not in seen:
            sent = await mail.send(message["id"], words(message["body"]))
            if sent["successful"]:
                seen.append(message["id"])
"""
INBOX_WITH_EACH = """
async def forward(message):
    await mail.send(message["id"], words(message["body"]))

async def main(folder: str) -> None:
    '''Forward each new message.'''
    messages = (await mail.inbox(Path(folder).name))["data"]["messages"]
    await each(messages, forward, key=lambda message: message["id"])
"""
LOADER = """
async def main(folder: str) -> None:
    '''Load each new file, and mail if its total is off.'''
    loaded = state.setdefault("loaded", [])
    for path in sorted(Path(folder).iterdir()):
        if path.name not in loaded:
            *amounts, total = map(int, path.read_text().split(","))
            await db.insert(path.name, words(amounts))
            loaded.append(path.name)
            if sum(amounts) != total:
                await mail.send(path.name, words("the total is off"))
"""
LOADER_WITH_EACH = """
async def load(path):
    *amounts, total = map(int, path.read_text().split(","))
    await db.insert(path.name, words(amounts))
    if sum(amounts) != total:
        await mail.send(path.name, words("the total is off"))

async def main(folder: str) -> None:
    '''Load each new file, and mail if its total is off.'''
    await each(sorted(Path(folder).iterdir()), load, key=lambda path: path.name)
"""
BODIES = {"inbox": (INBOX, INBOX_WITH_EACH), "loader": (LOADER, LOADER_WITH_EACH)}


def code_of(kind, style, version):
    """Every third version words its messages anew. The others change only a comment."""
    head = HEAD.format(
        imported="each" if style == "each" else "state",
        servers="mail" if kind == "inbox" else "db, mail",
        wording=f"Form {version // 3}:",
        time=" at {time.time()}" if style == "timed" else "",
    )
    return f"{head}{BODIES[kind][style == 'each']}# Version {version}.\n"
