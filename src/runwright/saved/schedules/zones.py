"""Finds the IANA name of a schedule's time zone: the one given, or this machine's."""

import os
import time
from datetime import datetime
from functools import cache
from importlib.resources import files
from zoneinfo import ZoneInfo, available_timezones

from runwright.errors import InvalidInput
from runwright.tools.server import suggestion

WEEK_SECONDS = 7 * 24 * 3600
PLACES_BY_ABBREVIATIONS = {
    "et est edt": "America/New_York or America/Panama",
    "ct cst cdt": "America/Chicago or Asia/Shanghai",
    "mt mst mdt": "America/Denver or America/Phoenix",
    "pt pst pdt": "America/Los_Angeles",
    "bst": "Europe/London",
    "cest": "Europe/Berlin",
    "eest": "Europe/Athens",
    "ist": "Asia/Kolkata, Asia/Jerusalem or Europe/Dublin",
    "jst": "Asia/Tokyo",
    "aest aedt": "Australia/Sydney or Australia/Brisbane",
}
"""IANA has EST and MST too, but with no daylight saving, so they are an hour off in summer."""


def zone_name(given: str | None) -> str:
    """The zone's name as IANA spells it. With none given, this machine's."""
    name = (given or "").strip()
    if not name:
        return _machine_zone()
    known = _known_zones()
    wanted = name.lower().replace(" ", "_")
    for abbreviations, places in PLACES_BY_ABBREVIATIONS.items():
        if wanted in abbreviations.split():
            raise InvalidInput(
                f"{name} doesn't say when the clocks change. As the time zone, give a place, such "
                f"as {places}."
            )
    if wanted in known:
        return known[wanted]
    cities = [zone for key, zone in known.items() if key.endswith(f"/{wanted}")]
    # A name that only looks like an abbreviation or an offset would be another time.
    named = [zone for zone in known.values() if "/" in zone and not zone.startswith("Etc/")]
    hint = f" Did you mean {cities[0]!r}?" if cities else suggestion(name, named)
    raise InvalidInput(
        f"There is no time zone {name[:80]!r}.{hint} Give a name such as Europe/Berlin or UTC."
    )


@cache
def _known_zones() -> dict[str, str]:
    """Each zone's IANA name, by that name and by its Windows name in lower case."""
    from tzlocal.windows_tz import win_tz

    zones = sorted(available_timezones() - {"localtime", "Factory"})
    # Windows also has names such as UTC+12, which in TZ mean the opposite offset.
    of_windows = {key.lower().replace(" ", "_"): win_tz[key] for key in win_tz if " " in key}
    return of_windows | {zone.lower(): zone for zone in zones}


def _machine_zone() -> str:
    from tzlocal import get_localzone_name

    variable = os.environ.get("TZ", "").removeprefix(":").removeprefix("posix/")
    if named := _known_zones().get(variable.lower().replace(" ", "_")):
        return named
    try:
        configured = get_localzone_name() or "UTC"
    except (LookupError, ValueError):
        configured = "UTC"
    # The C library takes a TZ that it can't read for UTC, so that clock proves nothing.
    if not variable or variable in ("UTC0", "UTC+0") or os.path.isfile(variable):
        for name in (configured, "UTC"):
            if _matches_clock(name):
                return name
    cause = f"TZ is {variable[:80]!r}, which" if variable else "This machine's /etc/localtime"
    raise InvalidInput(
        f"{cause} names no time zone. Give the schedule a timezone, such as Europe/Berlin or UTC."
    )


def _matches_clock(name: str) -> bool:
    """Whether this machine's local time is that zone's throughout the coming year.

    The files that name a machine's zone go stale, and a container may have another zone mounted
    over the system's file of that name. So the rules are read from the `tzdata` package.
    """
    try:
        with files("tzdata.zoneinfo").joinpath(name).open("rb") as file:
            zone = ZoneInfo.from_file(file)
    except (OSError, ValueError):
        return False
    moments = (datetime.fromtimestamp(time.time() + n * WEEK_SECONDS, zone) for n in range(53))
    return all(moment.utcoffset() == moment.astimezone().utcoffset() for moment in moments)
