"""The bubblewrap jail, whose namespaces give guests their own files, processes and loopback."""

import functools
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from runwright.errors import Unavailable
from runwright.sandbox.access import Grants
from runwright.sandbox.jails import Confinement, Step, seccomp

TMP = Path("/tmp")
APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")


class Bubblewrap:
    name = "bubblewrap"

    @property
    def fix(self) -> str:
        if not _program():
            return "Install it: apt install bubblewrap."
        with suppress(OSError):
            if APPARMOR_SWITCH.read_text().strip() == "1":
                return (
                    "AppArmor keeps it from making user namespaces, as on stock Ubuntu 24.04. "
                    "Give bwrap a profile with the rule `userns,`, as docs/security.md shows."
                )
        if any(map(os.path.exists, CONTAINER_MARKS)):
            return (
                "A container's default filters keep it from making namespaces. Use Landlock, or "
                "start the container as docs/security.md shows."
            )
        return "Allow it to make user namespaces: see user.max_user_namespaces in sysctl."

    def confine(self, access: Grants) -> Confinement:
        if (program := _program()) is None:
            raise Unavailable("bwrap is not installed")
        # As pid 1, the supervisor can't be signalled by guests, and its exit kills them all.
        launcher = [program, "--unshare-all", "--as-pid-1", "--hostname", "localhost"]
        overlaid = [folder for folder in access.throwaway if _can_overlay(program, folder)]
        identities = {k: v for k, v in access.identities.items() if Path(k) not in overlaid}
        steps: list[Step] = [
            ("check_folders", identities),
            ("drop_privileges", None),
            ("seccomp", seccomp.namespaced_filter(access.network)),
        ]
        if access.network:
            launcher.append("--share-net")
        if os.geteuid() == 0:
            # Root owns the device files that bwrap shares, and could change their modes.
            launcher += ["--cap-drop", "ALL", "--cap-add", "CAP_SYS_ADMIN"]
            steps.insert(0, ("freeze_devices", None))
        launcher += [*_mounts(access, overlaid), "--chdir", "/", "--"]
        return Confinement(launcher, steps, temp=TMP, has_own_loopback=not access.network)


def _program() -> str | None:
    return shutil.which("bwrap") or shutil.which("bwrap", path=os.defpath)


@functools.cache
def _can_overlay(program: str, folder: Path) -> bool:
    """An overlay needs bubblewrap 0.11, Linux 5.11, and a folder with no mount inside it."""
    overlay = ["--overlay-src", str(folder), "--tmp-overlay", str(folder)]
    command = [program, "--unshare-all", "--ro-bind", "/", "/", *overlay, "/bin/sh", "-c", ":"]
    return not subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode


def _mounts(access: Grants, overlaid: list[Path]) -> list[str]:
    granted = [*access.readable, *access.writable]
    # An empty read-only layer hides the home, and keeps mount points out of the guest's /tmp.
    covers = {TMP / path.parts[2] for path in granted if TMP in path.parent.parents}
    covers = {cover for cover in covers if not any(map(cover.is_relative_to, granted))}
    if any(map(access.hidden.is_relative_to, granted)):
        covers.add(access.hidden)

    scratch = access.hidden / "scratch"
    mounts = {
        Path("/proc"): ["--proc"],
        Path("/dev"): ["--dev"],
        Path("/dev/shm"): ["--bind", str(access.temp)],
        TMP: ["--bind", str(access.temp)],
        # Its mount points are folders of the host, which moves a mount by renaming one.
        scratch: ["--bind", str(access.view)],
        **{path: ["--tmpfs"] for path in covers},
        **{path: ["--ro-bind", str(path)] for path in access.readable},
        **{path: ["--bind", str(path)] for path in access.writable},
        **{path: ["--overlay-src", str(path), "--tmp-overlay"] for path in overlaid},
    }
    arguments = []
    for path in sorted(mounts, key=lambda path: len(path.parts)):
        arguments += [*mounts[path], str(path)]
    for path in (*covers, scratch, Path("/proc"), Path("/dev"), Path("/")):
        arguments += ["--remount-ro", str(path)]
    return arguments
