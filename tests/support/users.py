"""Lets root run a command as an ordinary user."""

import shutil
import sys
from pathlib import Path

import pytest

NOBODY = 65534
CHECKOUT = Path(__file__).resolve().parents[2]


def as_ordinary_user(command):
    """Python or the checkout may lie below a folder that only root enters, such as /root.

    The command gets a view of the files in which just those two can be reached there.
    """
    if not shutil.which("bwrap"):
        pytest.skip("root needs bubblewrap to test as another user")
    needed = {Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), CHECKOUT}
    view, made = ["bwrap", "--dev-bind", "/", "/"], set()
    for path in sorted(needed):
        lineage = list(reversed(path.parents))
        closed = next((folder for folder in lineage if not folder.stat().st_mode & 0o001), None)
        if closed:
            for folder in lineage[lineage.index(closed) :]:
                if folder not in made:
                    view += ["--perms", "0755", "--tmpfs" if folder == closed else "--dir", folder]
                    made.add(folder)
            view += ["--ro-bind", path, path]
    ids = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--inh-caps=-all"]
    return [*view, "--cap-add", "ALL", "setpriv", *ids, *command]
