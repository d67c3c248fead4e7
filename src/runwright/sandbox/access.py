"""Describes the files and network that a guest may use, in one form that every jail enforces."""

import functools
import os
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runwright.errors import InvalidInput, Unavailable
from runwright.nofollow import leads_through
from runwright.rights import Rights
from runwright.settings.sandbox import SandboxSettings
from runwright.unicode import decode

GUEST_CODE = Path(__file__).resolve().parent / "guest"
PYTHON = Path(sys.executable).resolve()

_PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec")
_DATA_FOLDERS = ("share", "include")
_INSTALLED_ALONGSIDE = ("lib", "lib64", "ssl/openssl.cnf", "ssl/cert.pem", "share/zoneinfo")
_HARMLESS_CONFIG = (
    *("alternatives", "ld.so.cache", "localtime", "fonts", "mime.types", "os-release"),
    *("hosts", "nsswitch.conf", "resolv.conf", "gai.conf", "services", "protocols"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "crypto-policies"),
    *("pki/tls/certs", "pki/tls/openssl.cnf", "pki/ca-trust"),
)
# Only parts of /usr and /etc are listed, since /usr/src/app and /etc/shadow hold secrets.
SYSTEM_PATHS = (
    *(Path(base, name) for base in ("/", "/usr", "/usr/local") for name in _PROGRAM_FOLDERS),
    *(Path(base, name) for base in ("/usr", "/usr/local") for name in _DATA_FOLDERS),
    *(Path("/etc", name) for name in _HARMLESS_CONFIG),
    Path("/nix/store"),
    Path("/sys/devices/system/cpu"),
)


@dataclass(frozen=True)
class Grants:
    readable: Sequence[Path]
    writable: Sequence[Path]
    hidden: Path
    """runwright's home. Guests see only the granted paths in it, even if its parent is granted."""
    temp: Path
    view: Path
    """The folder that a jail with its own mounts sees as the home's `scratch`."""
    network: bool
    identities: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The device and inode of each of the operator's folders. Other code may be able to swap one
    for a link while the jail starts, so the jail checks that it got these."""
    throwaway: Sequence[Path] = ()
    """Readable folders that a dry run may seem to change, if the jail can discard the changes."""


def grant(
    settings: SandboxSettings,
    rights: Rights,
    *,
    readable: Sequence[Path],
    writable: Sequence[Path],
    temp: Path,
    view: Path,
) -> Grants:
    """Returns grants for the system's libraries, the given paths, and the folders in `rights`."""
    shared = operator_folders(settings, rights)
    throwaway = []
    if rights.dry_run:
        # No identity can be checked through an overlay, so guests must be unable to swap a folder.
        changeable = (path for path, may_write in shared.items() if may_write and path.is_dir())
        throwaway = [path for path in changeable if not is_guest_writable(settings, path.parent)]
        shared = dict.fromkeys(shared, False)
    read = [*SYSTEM_PATHS, *_interpreter_paths(), GUEST_CODE, type_checker(), *readable]
    folders = {*read, *shared, *writable}
    # A link inside a granted folder is there already, and bubblewrap can't mount over it.
    read = [path for path in read if folders.isdisjoint(path.parents) or not os.path.islink(path)]
    return Grants(
        readable=[
            *dict.fromkeys(path for path in read if os.path.exists(path)),
            *(path for path, may_write in shared.items() if not may_write),
        ],
        writable=[temp, *writable, *(path for path, may_write in shared.items() if may_write)],
        hidden=settings.home,
        temp=temp,
        view=view,
        network=rights.allow_network,
        identities={str(folder): _identity(folder) for folder in shared},
        throwaway=throwaway,
    )


def operator_folders(settings: SandboxSettings, rights: Rights | None = None) -> dict[Path, bool]:
    """Returns the mounts and the workdir, each with whether code may write there.

    They are those of `rights`, or else of this process. Raises if one is missing or lies in the
    home.
    """
    folders = (rights or Rights.of_sandbox(settings)).folders
    for folder in folders:
        if not folder.exists():
            raise InvalidInput(
                f"{folder} doesn't exist. Give --mount (as DIR or DIR:rw) and --workdir a folder."
            )
        if folder.is_relative_to(settings.home):
            raise InvalidInput(
                f"{folder} is in runwright's home, which guest code must not see. "
                "Give --mount and --workdir another folder."
            )
    return folders


def _identity(folder: Path) -> tuple[int, int]:
    descriptor = os.open(folder, getattr(os, "O_PATH", os.O_RDONLY))
    try:
        opened = f"/proc/self/fd/{descriptor}" if sys.platform == "linux" else folder
        if os.path.realpath(opened) != str(folder):
            raise InvalidInput(f"{folder} has become a link. Mount the folder that it leads to.")
        status = os.fstat(descriptor)
        return status.st_dev, status.st_ino
    finally:
        os.close(descriptor)


def has_stale_folder(grants: Grants) -> bool:
    """Says whether a mount has been deleted or replaced. A jail would go on showing the old one."""
    try:
        return any(_identity(Path(path)) != known for path, known in grants.identities.items())
    except (OSError, InvalidInput):
        return True


def is_guest_writable(settings: SandboxSettings, path: Path) -> bool:
    """Whether guest code can change the file, or any link on the way to it."""
    shared = (folder for folder, may_write in operator_folders(settings).items() if may_write)
    return leads_through(path, {settings.home, *shared})


def is_exposed(settings: SandboxSettings, config: Path) -> bool:
    """Whether guest code can change a config file. Guests can't reach those in the home."""
    if config.is_relative_to(settings.home):
        config = config.resolve()
    return not config.is_relative_to(settings.home) and is_guest_writable(settings, config)


def read_config(settings: SandboxSettings, started: float, path: Path) -> str:
    """Reads a file that decides which programs start, unless a guest may have changed it."""
    with path.open("rb") as file:
        text = decode(file.read())
        has_changed = os.fstat(file.fileno()).st_ctime > started
    if has_changed and is_exposed(settings, path):
        raise Unavailable(
            f"{path} has changed, and code can write there. Check it and restart runwright, or "
            "move it out of the writable folder."
        )
    return text


def library_folders() -> list[Path]:
    """Returns the folders of runwright's own dependencies, from which a kernel imports IPython."""
    names = ("site-packages", "dist-packages")
    return [Path(entry).resolve() for entry in sys.path if Path(entry).name in names]


def program_paths(executable: Path) -> list[Path]:
    """Returns a program's path, and those of the libraries that conda or the like adds to it."""
    return [executable, *(executable.parent.parent / name for name in _INSTALLED_ALONGSIDE)]


@functools.cache
def type_checker() -> Path:
    from ty import find_ty_bin

    return Path(find_ty_bin()).resolve()


def _interpreter_paths() -> list[Path]:
    standard_library = Path(sysconfig.get_path("stdlib")).resolve()
    return [*program_paths(PYTHON), standard_library, *library_folders()]
