"""Linux namespaces through bubblewrap: own files, processes and loopback."""

import os
import shutil
from pathlib import Path

from runwright.errors import Unavailable
from runwright.sandbox.access import Access
from runwright.sandbox.jails import Confinement, Step, seccomp

TMP = Path("/tmp")


class Bubblewrap:
    name = "bubblewrap"
    fix = "Install it (apt install bubblewrap), and allow it to make user namespaces."

    def confine(self, access: Access) -> Confinement:
        program = shutil.which("bwrap") or shutil.which("bwrap", path=os.defpath)
        if program is None:
            raise Unavailable("bwrap is not installed")
        # As pid 1, the supervisor can't be signalled from inside, and its end ends everything.
        launcher = [program, "--unshare-all", "--as-pid-1", "--hostname", "localhost"]
        steps: list[Step] = [
            ("drop_privileges", None),
            ("seccomp", seccomp.namespaced_filter(access.network)),
        ]
        if access.network:
            launcher.append("--share-net")
        if os.geteuid() == 0:
            # Root owns the device files that bwrap shares, and could change their modes.
            launcher += ["--cap-drop", "ALL", "--cap-add", "CAP_SYS_ADMIN"]
            steps.insert(0, ("freeze_devices", None))
        return Confinement([*launcher, *_mounts(access), "--chdir", "/", "--"], steps)


def _mounts(access: Access) -> list[str]:
    granted = [*access.readable, *access.writable]
    # An empty read-only layer hides the home, and keeps mount points out of the guest's /tmp.
    covers = {TMP / path.parts[2] for path in granted if TMP in path.parent.parents}
    covers = {cover for cover in covers if not any(map(cover.is_relative_to, granted))}
    if any(map(access.hidden.is_relative_to, granted)):
        covers.add(access.hidden)

    mounts = {
        Path("/proc"): ["--proc"],
        Path("/dev"): ["--dev"],
        Path("/dev/shm"): ["--bind", str(access.temp)],
        TMP: ["--bind", str(access.temp)],
        **{path: ["--tmpfs"] for path in covers},
        **{path: ["--ro-bind", str(path)] for path in access.readable},
        **{path: ["--bind", str(path)] for path in access.writable},
    }
    arguments = []
    for path in sorted(mounts, key=lambda path: len(path.parts)):
        arguments += [*mounts[path], str(path)]
    for path in (*covers, Path("/proc"), Path("/dev"), Path("/")):
        arguments += ["--remount-ro", str(path)]
    return arguments
