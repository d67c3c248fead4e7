"""Restores a backup, and holds back whatever the home may have sent since. It blocks."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import BaseModel
from sqlalchemy import Connection, select, update

from runwright.clock import now
from runwright.errors import Conflict, DatabaseDown, InvalidInput, Unavailable
from runwright.gate.approvals import holds
from runwright.home import archive, databases
from runwright.home.backup import NOT_NEEDED, REPLACED, SIGN_INS
from runwright.home.secrets import changing_secrets
from runwright.operations.states import UNFINISHED
from runwright.rights import MOUNT, Rights
from runwright.runs import lifecycle
from runwright.saved import storage
from runwright.saved.uses import keeps_state
from runwright.settings import Settings, variable_names
from runwright.settings.file import FILE_NAME
from runwright.settings.secrets import SECRETS_FILE, stored_secrets
from runwright.store.database import Database
from runwright.store.files import create_home
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import saved_owners, saved_runs, schedules

KEPT = (SECRETS_FILE, "secrets.lock", SIGN_INS, REPLACED)
"""What stays in a home that is restored into. Its keys are newer than a backup's."""
MAY_HAVE_GONE_ON = "The home was restored from a backup, and this may have gone on since then."
UNSEEN_TRAFFIC = (
    "Paused by a restore: under --allow-network, runwright can't hold back what it would send "
    "again. Check its state, then resume it."
)


class HeldJob(BaseModel, frozen=True):
    """A job whose writes wait for a person, until that person approves `approval_id`."""

    user: str
    tool: str
    approval_id: str


class Restored(BaseModel, frozen=True):
    home: Path
    created_at: datetime
    """When the backup was made."""
    held: list[HeldJob]
    left_out: list[str]
    """The keys that the backup lacks, each with the way to give it again."""
    notes: list[str]
    """What else a person should look at."""
    replaced: Path | None
    """The folder that has what was in the home before."""


def restore(settings: Settings, file: Path, *, replace: bool = False) -> Restored:
    """Makes the home what it was at the backup. With `replace`, its contents are moved aside."""
    home, file = settings.home, file.expanduser().resolve()
    manifest = archive.read_manifest(file)
    with _alone_in(settings):
        old = [each for each in home.iterdir() if each.name not in KEPT]
        is_used = any(p.name == archive.DATABASE or not NOT_NEEDED.fullmatch(p.name) for p in old)
        if is_used and not replace:
            raise Conflict(
                f"{home} is a home already. Restore into a new folder with --home, or give "
                f"--replace, which moves what it has to {home / REPLACED}."
            )
        with tempfile.TemporaryDirectory(prefix=".restoring", dir=home) as name:
            archive.extract(file, staged := Path(name))
            (files := staged / archive.FILES).mkdir(exist_ok=True)
            secrets = {**stored_secrets(files), **stored_secrets(home)}
            with _staged_database(staged, settings, file, manifest) as copy:
                with copy.writing() as connection:
                    held, notes = _hold_back(connection, settings, manifest.created_at)
                if settings.database_url:
                    target = Database(settings.model_copy(update={"home": staged}))
                    with contextlib.closing(target):
                        databases.load(copy, target)
            os.sync()
            if settings.database_url and settings.source_of("database_url") == FILE_NAME:
                # The file that names the new database is about to be moved aside.
                url = settings.database_url.get_secret_value()
                secrets[variable_names("database_url")[0]] = url
            replaced = _move_aside(home, old)
            for path in files.iterdir():
                is_needed = path.name != SECRETS_FILE and not NOT_NEEDED.fullmatch(path.name)
                if is_needed and not (home / path.name).exists():
                    path.rename(home / path.name)
            if secrets:
                with changing_secrets(home) as values:
                    values.update(secrets)
            if not settings.database_url:
                (staged / archive.DATABASE).rename(home / archive.DATABASE)
    if manifest.has_secrets:
        notes.append("Tokens that were revoked since the backup work again: runwright token list")
    left_out = [each for each in manifest.left_out if each.split()[-1] not in secrets]
    facts = {"held": held, "left_out": left_out, "notes": notes, "replaced": replaced}
    return Restored(home=home, created_at=manifest.created_at, **facts)


@contextlib.contextmanager
def _alone_in(settings: Settings) -> Iterator[None]:
    """Keeps other processes from opening the home. Raises if one has it open."""
    is_new = not settings.home.exists()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, folder := os.open(create_home(settings), os.O_RDONLY))
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(
                f"{settings.home} is in use. Close the editors and programs that use it, and run "
                "`runwright service uninstall`. Or restore into a new folder with --home."
            ) from None
        try:
            yield
        finally:
            if is_new and not any(settings.home.iterdir()):
                settings.home.rmdir()


def _staged_database(
    folder: Path, settings: Settings, file: Path, manifest: archive.Manifest
) -> contextlib.closing[Database]:
    try:
        return databases.opened_in(folder, settings)
    except DatabaseDown as error:
        raise InvalidInput(f"The database in {file} can't be opened. {error}") from None
    except Unavailable:
        raise archive.from_newer_release(file, manifest) from None


def _move_aside(home: Path, old: list[Path]) -> Path | None:
    """Moves files to a folder in the home, where no guest sees them. The database goes first."""
    if not old:
        return None
    (home / REPLACED).mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{now():%Y-%m-%d-%H%M}-", dir=home / REPLACED))
    for path in sorted(old, key=lambda path: not path.name.startswith(archive.DATABASE)):
        path.rename(folder / path.name)
    return folder


def _hold_back(
    connection: Connection, settings: Settings, made_at: datetime
) -> tuple[list[HeldJob], list[str]]:
    """Makes sure that nothing which may have gone out since the backup is sent again unasked."""
    notes = []
    # A planner's model would word its writes anew, and open traffic doesn't pass the gate.
    unfinished = runs.c.status.in_(UNFINISHED)
    for run in connection.execute(select(runs).where(unfinished)).all():
        if run.kind == "agent" or (run.kind == "tool" and (run.rights or {}).get("allow_network")):
            lifecycle.cancel(connection, run.owner, run.id, MAY_HAVE_GONE_ON)
            notes.append(f"Run {run.id} is canceled, since it may have gone on after the backup.")
    # The backup may lack the queue's own tables. A run with no queue is adopted by any process.
    connection.execute(update(runs).where(runs.c.status == "queued").values(queue=None))
    holds.ask_again(connection, made_at, now() + timedelta(seconds=settings.approval_ttl))

    of_runs = select(*saved_runs.c["owner", "tool"]).join(runs).where(unfinished)
    jobs = {(row.owner, row.tool) for row in connection.execute(of_runs)}
    for row in connection.execute(select(schedules)).all():
        jobs.add((row.owner, row.tool))
        rights, name = Rights.from_json(row.rights), f"The schedule {row.id} of {row.tool}"
        if rights.allow_network and not row.is_paused:
            pause = update(schedules).filter_by(id=row.id).values(is_paused=True)
            times = dict.fromkeys(["next_run", "due_at", "retry_at"])
            connection.execute(pause.values(**times, problem=UNSEEN_TRAFFIC))
            notes.append(f"{name}: {UNSEEN_TRAFFIC}")
        if missing := [str(folder) for folder in rights.folders if not folder.exists()]:
            notes.append(
                f"{name} has {', '.join(missing)}, which this machine lacks. Put the new path in "
                f"{FILE_NAME} and in the tool, then run: runwright schedules edit {row.id}"
            )
    held = []
    for user in connection.scalars(select(saved_owners.c.owner)).all():
        for tool in storage.latest(connection, user):
            may_send = any(not entry.startswith(MOUNT) for entry in tool.uses)
            if may_send and (keeps_state(tool) or (user, tool.name) in jobs):
                approval_id = holds.hold(connection, user, tool.name, tool.version, made_at)
                held.append(HeldJob(user=user, tool=tool.name, approval_id=approval_id))
    return held, notes
