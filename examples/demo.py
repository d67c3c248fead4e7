"""Runs the tour notebook in a home of its own. It needs no key: `make demo`."""

import sys
import tempfile
from pathlib import Path

from runwright import Runwright
from runwright.errors import RunwrightError, Unavailable

TOUR = Path(__file__).with_name("tour.src.md")


def run_tour(client: Runwright) -> bool:
    notebook = client.notebooks.open(TOUR)
    skipped = None
    for cell in notebook.cells():
        if cell.filename is None:
            continue
        try:
            output = notebook.execute(cell.id)
        except Unavailable as problem:
            if cell.filename.endswith(".py"):
                raise
            skipped = problem
            print(f"--- {cell.filename}: skipped\n")
            continue
        print(f"--- {cell.filename} ({output.duration_ms:.0f} ms)\n{output.stdout}{output.stderr}")
        if not output.success:
            return False
    if skipped:
        print(f"Only the Python cells ran. {skipped}")
    print(f"Run it again, or a notebook of your own: .venv/bin/runwright run examples/{TOUR.name}")
    return True


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory() as home, Runwright(home=home) as client:
            sys.exit(0 if run_tour(client) else 1)
    except RunwrightError as error:
        sys.exit(f"runwright: {error}")
