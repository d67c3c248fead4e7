"""A process's profile: the settings that decide what its work may do, and where data goes."""

import hashlib
import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from runwright.settings import Settings, flag_name
from runwright.settings.approvals import CONFIRM_MODES
from runwright.settings.hosts import HostPattern, SecretGrant

Value = bool | str | list[str]


def _differs(ours: Any, theirs: Any) -> bool:
    return bool(ours != theirs)


def _only_ours(ours: Any, theirs: Any) -> bool:
    return bool(ours and ours != theirs)


def _only_theirs(ours: Any, theirs: Any) -> bool:
    return _only_ours(theirs, ours)


def _has_more(ours: list[str] | None, theirs: list[str] | None) -> bool:
    return not set(ours or ()) <= set(theirs or ())


def _has_fewer(ours: list[str] | None, theirs: list[str] | None) -> bool:
    return _has_more(theirs, ours)


def _allows_more(ours: list[str] | None, theirs: list[str] | None) -> bool:
    return bool(theirs) and (not ours or _has_more(ours, theirs))


def _mounts_more(ours: list[str] | None, theirs: list[str] | None) -> bool:
    def covers(granted: str, wanted: str) -> bool:
        inside = Path(wanted.removesuffix(":rw")).is_relative_to(granted.removesuffix(":rw"))
        return inside and (granted.endswith(":rw") or not wanted.endswith(":rw"))

    return not all(any(covers(each, wanted) for each in theirs or ()) for wanted in ours or ())


def _grants_more(parse: Callable[[str], Any]) -> Callable[[Any, Any], bool]:
    def compare(ours: list[str] | None, theirs: list[str] | None) -> bool:
        granted = [parse(each) for each in theirs or ()]
        return not all(any(each.covers(parse(wanted)) for each in granted) for wanted in ours or ())

    return compare


def _asks_less(ours: str | None, theirs: str | None) -> bool:
    return CONFIRM_MODES.index(ours or "writes") < CONFIRM_MODES.index(theirs or "writes")


def _never(ours: Any, theirs: Any) -> bool:
    return False


# Each setting of a profile, and whether our value grants something that theirs doesn't.
PARTS: dict[str, Callable[[Any, Any], bool]] = {
    "openrouter_base_url": _differs,
    "smart_spawn_api_url": _only_ours,
    "mcp_config": _differs,
    "composio_api_key": _only_ours,
    "composio_base_url": _differs,
    "composio_toolkits": _has_more,
    "fake_client_factory": _only_ours,
    "read_only": _only_theirs,
    "read_only_tools": _has_more,
    "allow_tools": _allows_more,
    "deny_tools": _has_fewer,
    "confirm": _asks_less,
    "confirm_tools": _has_fewer,
    "sandbox": _only_ours,
    "allow_network": _only_ours,
    "allow_host": _grants_more(HostPattern.parse),
    "secret": _grants_more(SecretGrant.parse),
    "mount": _mounts_more,
    "workdir": _only_ours,
    "pass_env": _has_more,
    "allow_build_scripts": _only_ours,
    "python": _only_ours,
    # Any notebook may install these itself.
    "packages": _never,
    "plan_packages": _never,
}


class Profile(BaseModel):
    """It holds no secret, so it can be stored as JSON and shown."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    parts: dict[str, Value] = {}
    """By setting. Defaults are left out, so a later release's new settings keep the digest."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        values = {name: _normalized(settings, name) for name in PARTS}
        return cls(parts={name: value for name, value in values.items() if value})

    @property
    def digest(self) -> str:
        """Names the queue of work with this profile. It is the same on any machine.

        `confirm` is left out, since it travels with the work, and any process can honour it.
        """
        parts = {name: value for name, value in self.parts.items() if name != "confirm"}
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def confirm(self) -> str:
        return str(self.parts.get("confirm", "writes"))

    def exceeds(self, other: Self) -> list[str]:
        """The settings by which work here could do more than work under `other`."""
        return [
            name
            for name in self.differs_from(other)
            if PARTS.get(name, _differs)(self.parts.get(name), other.parts.get(name))
        ]

    def differs_from(self, other: Self) -> list[str]:
        names = self.parts | other.parts
        return [name for name in names if self.parts.get(name) != other.parts.get(name)]

    def describe(self, name: str) -> str:
        """One setting as a person reads it, such as `--mount /data` or `no --read-only`."""
        if name == "composio_api_key":
            return "COMPOSIO_API_KEY" if name in self.parts else "no COMPOSIO_API_KEY"
        return shlex.join(self._flag(name)) if name in self.parts else f"no {flag_name(name)}"

    def command(self, subcommand: str = "worker", *, beside: Self | None = None) -> str:
        """The command line that starts a process with this profile.

        It also undoes what `beside` has more, which may come from a variable or `settings.toml`.
        """
        names = [*(self.parts | (beside.parts if beside else {}))]
        key = ""
        if "composio_api_key" in self.parts:
            names.remove("composio_api_key")
            key = "" if beside and "composio_api_key" in beside.parts else "COMPOSIO_API_KEY=... "
        flags = [word for name in names for word in self._flag(name)]
        return key + shlex.join(["runwright", subcommand, *flags])

    def _flag(self, name: str) -> list[str]:
        field = Settings.model_fields.get(name)
        value = self.parts.get(name, field and field.default)
        if isinstance(value, bool):
            return [flag_name(name if value else f"no_{name}")]
        return [flag_name(name), ",".join(value) if isinstance(value, list) else value or ""]


def _normalized(settings: Settings, name: str) -> Value | None:
    """One spelling for one meaning. None for the default."""
    value = getattr(settings, name)
    if value == Settings.model_fields[name].default:
        return None
    match name:
        case "composio_api_key":
            return bool(value)
        case "sandbox":  # Every jail enforces the same grants.
            return "none" if value == "none" else None
        case "mcp_config" if value == settings.home / "mcp.json":
            return None
        case "mount":
            value = [_normalized_mount(mount) for mount in value]
        case (
            "allow_tools" | "read_only_tools" | "deny_tools" | "confirm_tools" | "composio_toolkits"
        ):
            value = [item.partition("=")[0].strip().lower() for item in value]
    if isinstance(value, list):
        return sorted(set(value))
    return value if isinstance(value, bool) else str(value)


def _normalized_mount(mount: str) -> str:
    folder, _, mode = mount.rpartition(":")
    path = Path(folder if mode.lower() in ("ro", "rw") else mount).expanduser().resolve()
    return f"{path}:rw" if mode.lower() == "rw" else str(path)
