"""Finds the hosts and variables that a tool's code needs, and that some rights don't give it."""

import re
from collections.abc import Iterable

from runwright.rights import HOST, Rights
from runwright.saved.records import Definition
from runwright.settings.hosts import HostPattern

REQUIRED_VARIABLE = re.compile(r"""\benviron\[["'](\w{1,80})["']\](?!\s*=[^=])""")
OPTIONAL_VARIABLE = re.compile(r"""\b(?:environ\.get|getenv)\(["'](\w{1,80})["']\)""")
SET_BY_JAIL = re.compile(r"HOME|PATH|TMPDIR|TZ|LANG|SSL_CERT_FILE|\w+_PROXY", re.IGNORECASE)
CREDENTIAL = re.compile(r"KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
MOST_FLAGS = 5


def missing_grants(tool: Definition, rights: Rights, user: str) -> dict[str, str]:
    """Returns each such host or variable, with the flag that would grant it."""
    missing, allowed = {}, rights.hosts_of(user)
    for host in (each.removeprefix(HOST) for each in tool.uses if each.startswith(HOST)):
        if not (rights.allow_network or any(map(HostPattern.parse(host).overlaps, allowed))):
            missing[host] = f"--allow-host {host}"
    given = {*rights.pass_env, *(each.name for each in rights.secrets_of(user))}
    keys = filter(CREDENTIAL.search, OPTIONAL_VARIABLE.findall(tool.code))
    for name in (*REQUIRED_VARIABLE.findall(tool.code), *keys):
        if name not in given and not SET_BY_JAIL.fullmatch(name):
            is_key = CREDENTIAL.search(name) and not rights.allow_network
            missing[name] = f"--secret {name}@HOST" if is_key else f"--pass-env {name}"
    return missing


def grants_behind(error: str, tool: Definition, rights: Rights, user: str) -> list[str]:
    """Returns the missing flags whose host or variable an error names."""
    return [flag for name, flag in missing_grants(tool, rights, user).items() if name in error]


def how_to_grant(flags: Iterable[str], schedule_id: str | None = None) -> str:
    """Says that a schedule, or else this process, lacks these flags, and how to give them."""
    listed = " ".join(list(flags)[:MOST_FLAGS])
    if schedule_id is None:
        return f"The code seems to need {listed}. Give that as a flag, or in settings.toml."
    return (
        f"The code seems to need {listed}, which its schedule lacks. Have that in settings.toml, "
        f"and then run `runwright schedules edit {schedule_id}`."
    )
