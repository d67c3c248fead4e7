"""The macOS jail. Each guest process enters a Seatbelt profile that denies by default."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

from runwright.sandbox.access import Grants
from runwright.sandbox.jails import Confinement

SYSTEM_PATHS = (
    "/System/Library",
    "/System/Volumes/Preboot/Cryptexes",
    "/Library/Fonts",
    "/private/var/db/timezone",
    "/private/var/select",
    "/opt/homebrew/Cellar",
    "/opt/homebrew/opt",
    "/usr/local/Cellar",
    "/usr/local/opt",
    # Homebrew's Node exits if it can't read OpenSSL's settings.
    "/opt/homebrew/etc/openssl@3/openssl.cnf",
    "/opt/homebrew/etc/openssl@3/cert.pem",
    "/usr/local/etc/openssl@3/openssl.cnf",
    "/usr/local/etc/openssl@3/cert.pem",
)
# `(deny default)` leaves `process-info*` open, and with it the host's environment.
# Shared memory has one namespace for the machine, so only Python's and OpenMP's names are allowed.
BASE = """\
(version 1)
(deny default)
(allow process-fork process-exec file-read-metadata)
(allow ipc-posix-sem)
(allow ipc-posix-shm* (ipc-posix-name-prefix "/psm_")
  (ipc-posix-name-prefix "/__KMP_REGISTERED_LIB_"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow signal (target same-sandbox))
(deny process-info*)
(allow process-info* (target self))
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.")
  (sysctl-name-prefix "kern.os") (sysctl-name "kern.version") (sysctl-name "kern.hostname")
  (sysctl-name "kern.argmax") (sysctl-name "kern.maxfilesperproc")
  (sysctl-name "kern.usrstack64") (sysctl-name "vm.loadavg"))
(allow file-read* (literal "/") (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read* file-write-data (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
"""
NETWORK = """\
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-inbound network-bind (local ip))
(allow system-socket)
(allow mach-lookup (global-name "com.apple.trustd.agent")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration"))
"""


class Seatbelt:
    name = "seatbelt"
    fix = "It is part of macOS, and can't be entered from inside another sandbox."

    def confine(self, access: Grants) -> Confinement:
        return Confinement(child_steps=[("seatbelt", _profile(access))], can_move_work=False)


def _profile(access: Grants) -> str:
    readable = [*access.readable, *map(Path, SYSTEM_PATHS)]
    if ".framework" in sys.base_prefix:
        readable.append(Path(sys.base_prefix))

    def grants(*, within_home: bool) -> str:
        def chosen(paths: Iterable[Path]) -> list[Path]:
            return [path for path in paths if path.is_relative_to(access.hidden) == within_home]

        return _rule("allow file-read* file-map-executable", chosen(readable)) + _rule(
            "allow file-read* file-map-executable file-write*", chosen(access.writable)
        )

    # The last rule that matches wins, but one that names an operation beats a wildcard.
    return "".join(
        [
            BASE,
            grants(within_home=False),
            _rule("deny file-read-data file-read-xattr file-write*", [access.hidden]),
            _rule("allow file-read-data", [*_within(access.hidden, readable, access.writable)]),
            grants(within_home=True),
            NETWORK if access.network else "",
        ]
    )


def _within(folder: Path, *groups: Iterable[Path]) -> list[Path]:
    return [path for group in groups for path in group if path.is_relative_to(folder)]


def _rule(action: str, paths: list[Path]) -> str:
    quoted = (json.dumps(str(path.resolve()), ensure_ascii=False) for path in paths)
    filters = " ".join(f"(subpath {path})" for path in quoted)
    # A rule with no filter would match everything.
    return f"({action} {filters})\n" if paths else ""
