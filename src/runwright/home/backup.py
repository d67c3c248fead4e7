"""Backs up a home while it is in use. It blocks."""

import json
import re
import tempfile
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel
from sqlalchemy import Connection, delete, update

from runwright import __version__
from runwright.clock import now
from runwright.errors import InvalidInput, NotFound
from runwright.home import archive, databases, keys
from runwright.rights import Rights
from runwright.settings import Settings, variable_names
from runwright.settings.file import FILE_NAME
from runwright.settings.secrets import SECRETS_FILE, stored_secrets
from runwright.store.database import Database
from runwright.store.tables.alerts import announcements, channels, outbox
from runwright.store.tables.operations import processes
from runwright.store.tables.runs import workers
from runwright.store.tables.saved import schedules
from runwright.store.tables.server import tokens, web_actions, web_sessions

MCP_CONFIG = "mcp.json"
SIGN_INS = "oauth"
REPLACED = "replaced"
"""The folder in which a restore keeps what the home had before."""
NOT_NEEDED = re.compile(
    rf"scratch|processes|reserve|artifacts|catalogue|tool-lists|tool-vectors|{REPLACED}"
    r"|.*\.lock|runwright\.db.*|service\.(json|log.*)|\.restoring.*|oidc-keys\.json"
)
"""What a home makes again by itself, or what belongs to the processes on this machine."""
MAY_HOLD_KEYS = re.compile(
    rf"{SIGN_INS}|\..*|.*\.(env|pem)|(settings\.toml|mcp\.json).+|.*(tokens|{keys.KEY_NAME.pattern}).*",
    re.IGNORECASE,
)
OF_THE_MOMENT = (workers, processes, web_sessions, web_actions, outbox, announcements, channels)
"""The tables whose rows would be untrue in a restored home. Its messages may have gone out since,
and a phone's buttons may have been pressed."""


class Backup(BaseModel, frozen=True):
    file: Path
    bytes: int
    created_at: datetime
    has_secrets: bool
    left_out: list[str]
    """The keys that it lacks, each with the way to give it again."""
    problems: list[str]
    """The files that are missing from it, or may be incomplete."""


def back_up(settings: Settings, db: Database, file: Path, *, secrets: bool = False) -> Backup:
    """Writes the home's database and files to `file`. Only an earlier backup is overwritten."""
    file, created_at = _checked_target(settings, file, secrets), now()
    rewritten, left_out = _rewritten_files(settings, secrets)
    own_database = Path(db.url.database or "").name if db.is_sqlite else archive.DATABASE
    paths = []
    for path in sorted(settings.home.iterdir()):
        is_handled = path.name in rewritten or path.name.startswith(own_database)
        if is_handled or NOT_NEEDED.fullmatch(path.name):
            continue
        if secrets or not MAY_HOLD_KEYS.fullmatch(path.name):
            paths.append(path)
        elif path.name == SIGN_INS:
            left_out.append("Sign-ins to MCP servers: runwright login SERVER")
        else:
            left_out.append(f"The file {path.name}, which may hold keys: copy it yourself")
    with tempfile.TemporaryDirectory(prefix=f".{file.name[:50]}.", dir=file.parent) as name:
        databases.snapshot(db, scratch := Path(name), settings)
        with databases.opened_in(scratch, settings) as copy:
            with copy.writing() as connection:
                left_out += _drop_rows(connection, secrets)
            with copy.reading() as connection:  # A new file has no trace of the dropped rows.
                connection.exec_driver_sql("VACUUM INTO ?", (str(scratch / "clean.db"),))
        (scratch / archive.DATABASE).unlink()
        facts = {"created_at": created_at, "has_secrets": secrets, "left_out": left_out}
        manifest = archive.Manifest(format=archive.FORMAT, version=__version__, **facts)
        with archive.writing(file, manifest, scratch) as writer:
            writer.add_database(scratch / "clean.db")
            for entry, data in rewritten.items():
                if data:
                    writer.add_bytes(f"{archive.FILES}/{entry}", data)
            for path in paths:
                writer.add_tree(path)
    if (config := settings.mcp_config) and not config.is_relative_to(settings.home):
        writer.problems.append(f"{config} is left out, since it is not in the home.")
    return Backup(file=file, bytes=file.stat().st_size, problems=writer.problems, **facts)


def require_home(settings: Settings) -> None:
    """Refuses a mistyped home, whose empty backup would take the place of a good one."""
    if not (settings.database_url or (settings.home / archive.DATABASE).exists()):
        raise NotFound(f"{settings.home} has no database to back up. Name your home with --home.")


def _checked_target(settings: Settings, file: Path, secrets: bool) -> Path:
    file = file.expanduser().resolve()
    if not file.parent.is_dir():
        raise NotFound(f"There is no folder {file.parent}. Make it, or name another file.")
    if file.is_relative_to(settings.home):
        raise InvalidInput("A backup in the home would be lost with it. Name a file elsewhere.")
    if secrets and any(map(file.is_relative_to, Rights.of(settings).folders)):
        raise InvalidInput(f"Guest code can read {file.parent}. Keep secrets in another folder.")
    if file.exists() and not (file.is_file() and (not file.stat().st_size or _is_backup(file))):
        raise InvalidInput(f"{file} exists, and is not a backup. Name another file.")
    return file


def _is_backup(file: Path) -> bool:
    try:
        return bool(archive.read_manifest(file))
    except InvalidInput:
        return False


def _rewritten_files(settings: Settings, secrets: bool) -> tuple[dict[str, bytes], list[str]]:
    """Returns the files that are stored in a changed form, and the keys taken out of them.

    The database's URL is never stored, since a restored home must not use the old database.
    """
    home, of_database = settings.home, variable_names("database_url")
    stored = {k: v for k, v in stored_secrets(home).items() if k not in of_database}
    files = {SECRETS_FILE: json.dumps(stored).encode() if secrets and stored else b""}
    left_out = [] if secrets else [keys.to_give_again(name, "A secret") for name in sorted(stored)]
    if (home / FILE_NAME).exists():
        data, _ = keys.settings_without((home / FILE_NAME).read_bytes(), ["database_url"])
        fields = () if secrets else settings.secret_fields().values()
        files[FILE_NAME], taken = keys.settings_without(data, list(fields))
        left_out += taken
    configs = {home / MCP_CONFIG, settings.mcp_config}
    for path in [] if secrets else [each for each in home.iterdir() if each in configs]:
        try:
            files[path.name], taken = keys.config_without_keys(path.read_bytes())
        except (ValueError, RecursionError):
            files[path.name], taken = b"", [f"{path.name}, which isn't JSON: copy it yourself"]
        left_out += taken
    return files, left_out


def _drop_rows(connection: Connection, secrets: bool) -> list[str]:
    """Deletes what the backup must not have, and returns a line for each kind of key."""
    for table in OF_THE_MOMENT:
        connection.execute(delete(table))
    if secrets:
        return []
    users = set(connection.scalars(delete(tokens).returning(tokens.c.owner)))
    forget = update(schedules).where(schedules.c.secret.is_not(None)).values(secret=None)
    hooks = connection.execute(forget.returning(*schedules.c["id", "tool"]))
    return [
        *(f"The tokens of {user}: runwright token create {user}" for user in sorted(users)),
        *(f"A webhook of {tool}: runwright schedules secret {id} --set" for id, tool in hooks),
    ]
