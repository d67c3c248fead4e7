"""Makes a confined Python process look like a fresh interpreter, and starts its entry module."""

from __future__ import annotations

import importlib
import os
import site
import sys
from typing import Any

SITE_FOLDERS = ("site-packages", "dist-packages")


def note_working_folder() -> None:
    """Tells `multiprocessing`, which noted the working folder on its import, that it is another."""
    if workers := sys.modules.get("multiprocessing.process"):
        vars(workers).update(ORIGINAL_DIR=os.getcwd())


def main(setup: dict[str, Any]) -> None:
    for descriptor in setup["private_descriptors"]:
        os.set_inheritable(descriptor, False)
    sys.argv = [""]
    note_working_folder()
    packages = setup["packages"]
    # Installed packages go after the standard library and before the environment's own.
    sys.path[:] = [entry for entry in sys.path if entry not in packages]
    places = (at for at, entry in enumerate(sys.path) if os.path.basename(entry) in SITE_FOLDERS)
    place = next(places, len(sys.path))
    sys.path[place:place] = packages
    sys.path += setup["support"]
    # This runs the code in the packages' .pth files, so the supervisor must not do it.
    for folder in packages:
        site.addsitedir(folder)
    importlib.import_module(f".{setup['entry']}", __package__).main(setup)
