"""`python -m benchmarks [AREA...]` prints one table, and exits with 1 if a must is missed."""

import argparse
import importlib
import json
import os
import pkgutil
import sys
import traceback
from pathlib import Path

from benchmarks.harness.rows import Row

COLUMNS = ["row", "ours", "peer", "ratio", "must reach", "aim for", "met?"]


def main() -> int:
    folder = str(Path(__file__).parent)
    modules = pkgutil.iter_modules([folder])
    known = [module.name for module in modules if not module.ispkg and module.name[0] != "_"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"any of: {', '.join(known)}")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args()
    if unknown := set(options.areas) - set(known):
        parser.error(f"unknown area {', '.join(unknown)}; the areas are {', '.join(known)}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Every start would compile the sources.
    os.environ.update(DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1")

    rows, is_broken = [], False
    for area in options.areas or known:
        try:
            for row in importlib.import_module(f"benchmarks.{area}").rows():
                print(area, *filter(None, _cells(row)[:4]), sep=": ", file=sys.stderr)
                rows.append(row)
        except Exception:  # The other areas' figures are still worth having.
            traceback.print_exc()
            is_broken = True
    print(json.dumps(list(map(_data, rows)), indent=2) if options.json else _table(rows))
    return int(is_broken or any(row.must and not row.must.is_met(row) for row in rows))


def _data(row: Row) -> dict[str, object]:
    targets = {
        name: target and {"target": target.text, "met": bool(target.is_met(row))}
        for name, target in (("must", row.must), ("aim", row.aim))
    }
    return {**vars(row), "ratio": row.ratio if row.peer else None, **targets}


def _table(rows: list[Row]) -> str:
    lines = [COLUMNS, *map(_cells, rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(COLUMNS))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cells(row: Row) -> list[str]:
    verdicts = [
        f"{name} {'met' if target.is_met(row) else 'MISSED'}"
        for name, target in (("must", row.must), ("aim", row.aim))
        if target
    ]
    return [
        row.name,
        _amount(row.ours, row.unit),
        "" if row.peer is None else f"{_amount(row.peer, row.unit)} ({row.peer_name})",
        f"{row.ratio:.3g}" if row.peer else "",
        row.must.text if row.must else "",
        row.aim.text if row.aim else "",
        ", ".join(verdicts),
    ]


def _amount(value: float, unit: str) -> str:
    return f"{value:{',.0f' if value >= 100 else '.3g'}} {unit}".strip()


if __name__ == "__main__":
    sys.exit(main())
