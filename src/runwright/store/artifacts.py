"""Stores the artifacts of runs.

They live in the database, so they are written atomically and every machine can read them. The
file that `path` names is a copy in this machine's home, made when the artifact is first asked for.
"""

import base64
import contextlib
import hashlib
import re
import shutil
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select

from runwright.clock import now
from runwright.store.database import replacing_insert
from runwright.store.files import write_atomically
from runwright.store.tables.runs import artifacts
from runwright.unicode import to_utf8

TEXT_FILE, BINARY_FILE = "file", "file_base64"
"""The types of files that code has made. Their ids end with their names."""
SUFFIXES = {"raw": ".json", "plan": ".json", "merged": ".md"}

_THE_ONE = (artifacts.c.run_id == bindparam("run"), artifacts.c.node_id == bindparam("node"))
_READ = select(artifacts).where(*_THE_ONE)
_CONTENT = select(artifacts.c.content).where(*_THE_ONE)


def put_artifact(
    connection: Connection, owner: str, run_id: str, node_id: str, type: str, content: str
) -> None:
    """Stores an artifact in place of any that the node had."""
    data = to_utf8(content)
    row = {
        "run_id": run_id,
        "node_id": node_id,
        "owner": owner,
        "type": type,
        "bytes": len(data),
        "sha256": hashlib.sha256(data).hexdigest(),
        "created_at": now(),
        "content": data.decode(),
    }
    connection.execute(replacing_insert(connection.dialect.name, artifacts), row)


def read_artifact(connection: Connection, run_id: str, node_id: str) -> Row[Any] | None:
    return connection.execute(_READ, {"run": run_id, "node": node_id}).first()


def read_content(connection: Connection, run_id: str, node_id: str) -> str | None:
    content: str | None = connection.scalar(_CONTENT, {"run": run_id, "node": node_id})
    return content


def local_copy(connection: Connection, home: Path, artifact: Row[Any]) -> Path:
    """Returns the path of the artifact's copy, and writes it if the disk has room."""
    name = re.sub(r"[^\w-]", "_", artifact.node_id, flags=re.ASCII)[:80]
    suffix = SUFFIXES.get(artifact.type, ".txt")
    if artifact.type in (TEXT_FILE, BINARY_FILE):
        own = re.search(r"\.\w{1,10}$", artifact.node_id, re.ASCII)
        suffix = own[0] if own else ""
    path: Path = home / "artifacts" / artifact.run_id / f"{name}.{artifact.sha256[:8]}{suffix}"
    if not path.exists():
        content = read_content(connection, artifact.run_id, artifact.node_id) or ""
        with contextlib.suppress(OSError):
            write_atomically(path, as_bytes(artifact.type, content))
    return path


def as_bytes(type: str, content: str) -> bytes:
    return base64.b64decode(content) if type == BINARY_FILE else content.encode()


def delete_local_copies(home: Path, run_id: str) -> None:
    shutil.rmtree(home / "artifacts" / run_id, ignore_errors=True)


def can_write_copies(home: Path) -> bool:
    try:
        write_atomically(home / "artifacts" / ".probe", b"probe")
    except OSError:
        return False
    return True
