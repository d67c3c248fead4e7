"""Rights: what work may touch, and where its data may go.

A process gets its rights from its settings. Work keeps the rights that it was given, and runs with
`given & process`. That intersection is the only way in which rights are compared.
"""

import functools
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from runwright.settings import Settings, flag_name
from runwright.settings.approvals import CONFIRM_MODES
from runwright.settings.hosts import HostPattern, SecretGrant
from runwright.settings.models import OPENROUTER_URL
from runwright.settings.sandbox import SandboxSettings

T = TypeVar("T")
Grant = TypeVar("Grant", HostPattern, SecretGrant)
Texts = tuple[str, ...]

PROVIDER = ("openrouter_base_url", "smart_spawn_api_url")
TOOL_CONFIG = ("mcp_config", "composio_api_key", "composio_base_url", "fake_client_factory")
ENVIRONMENT = ("sandbox", "python", "workdir")
INDIVISIBLE = (*PROVIDER, *TOOL_CONFIG, *ENVIRONMENT)
"""There is no running with a part of these, so work that needs one waits for a process with it."""
PROCESS_WIDE = ("sandbox", "smart_spawn_api_url", "fake_client_factory")
"""A process that has one of these can't withhold it from its work."""
IN_JAIL = ("mount", "workdir", "python", "pass_env", "allow_network", "allow_host", "secret")
HOST, MOUNT = "host:", "mount:"
"""How entries of a saved tool's `uses` begin, unless they name tools."""


class Mount(NamedTuple):
    folder: Path
    is_writable: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        """Takes `DIR`, `DIR:ro` or `DIR:rw`."""
        folder, _, mode = text.rpartition(":")
        folder = folder if mode.lower() in ("ro", "rw") else text
        return cls(Path(folder), text.lower().endswith(":rw"))

    def resolved(self) -> "Mount":
        """With its real path. Rights hold these, and never follow a link that is made later."""
        return Mount(self.folder.expanduser().resolve(), self.is_writable)

    def __str__(self) -> str:
        return f"{self.folder}:rw" if self.is_writable else str(self.folder)


def _shared_mounts(ours: Texts, theirs: Texts) -> Texts:
    """Each folder gets the lesser access of the two. The innermost mount decides that access."""

    def access(mounts: Mapping[Path, bool], folder: Path) -> int:
        inner = next((each for each in (folder, *folder.parents) if each in mounts), None)
        return 0 if inner is None else 1 + mounts[inner]

    one, other = (dict(map(Mount.parse, each)) for each in (ours, theirs))
    shared: dict[Path, bool] = {}
    for folder in sorted(one | other):
        if (least := min(access(one, folder), access(other, folder))) != access(shared, folder):
            shared[folder] = least == 2
    return tuple(sorted(str(Mount(*each)) for each in shared.items()))


def _shared_grants(kind: type[Grant]) -> Callable[[Texts, Texts], Texts]:
    def shared(ours: Texts, theirs: Texts) -> Texts:
        pairs = product(map(kind.parse, ours), map(kind.parse, theirs))
        found = set(filter(None, (one.shared_with(other) for one, other in pairs)))
        widest = (a for a in found if not any(a != b and a.shared_with(b) == a for b in found))
        return tuple(sorted(map(str, widest)))

    return shared


def _all_lists(ours: tuple[Texts, ...], theirs: tuple[Texts, ...]) -> tuple[Texts, ...]:
    """Globs can't be intersected, so both lists stay, unless one holds all of the other."""
    lists = {*ours, *theirs}
    return tuple(sorted(a for a in lists if not any(set(b) < set(a) for b in lists)))


def _in_both(ours: Texts, theirs: Texts) -> Texts:
    return tuple(sorted({*ours} & {*theirs}))


def _in_either(ours: tuple[Any, ...], theirs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(sorted({*ours, *theirs}))


def _if_equal(ours: T, theirs: T) -> T | None:
    return ours if ours == theirs else None


def _stricter(ours: str, theirs: str) -> str:
    return max(ours, theirs, key=CONFIRM_MODES.index)


def _right(default: Any, intersect: Callable[[Any, Any], Any]) -> Any:
    return field(default=default, metadata={"intersect": intersect})


@dataclass(frozen=True)
class Rights:
    """Each field but `uses` and `dry_run` is a setting. It holds no secret's value."""

    mount: Texts = _right((), _shared_mounts)
    workdir: str | None = _right(None, _if_equal)
    python: str | None = _right(None, _if_equal)
    sandbox: str | None = _right(None, _if_equal)
    """`none`, or None for any jail, since all enforce the same."""
    pass_env: Texts = _right((), _in_both)
    allow_build_scripts: bool = _right(False, min)

    allow_network: bool = _right(False, min)
    allow_host: Texts = _right((), _shared_grants(HostPattern))
    secret: Texts = _right((), _shared_grants(SecretGrant))

    allow_tools: tuple[Texts, ...] = _right((), _all_lists)
    """Lists of globs. A tool must fit each list."""
    deny_tools: Texts = _right((), _in_either)
    read_only: bool = _right(False, max)
    read_only_tools: Texts = _right((), _in_both)
    confirm: str = _right("writes", _stricter)
    confirm_tools: Texts = _right((), _in_either)
    uses: tuple[tuple[str, Texts], ...] = _right((), _in_either)
    """The name and `uses` of each saved tool that the work is inside. An effect must fit each."""
    dry_run: bool = _right(False, max)
    """Whether the work may change nothing: the gate sends no write, and the jail keeps none."""

    mcp_config: str | None = _right("", _if_equal)
    """Empty for the home's own file, and None for no file at all."""
    composio_api_key: bool = _right(False, min)
    composio_base_url: str | None = _right("", _if_equal)
    composio_toolkits: Texts = _right((), _in_both)
    fake_client_factory: str | None = _right(None, _if_equal)
    openrouter_base_url: str | None = _right(OPENROUTER_URL, _if_equal)
    """The provider that may be sent the work's text. With None, it can't `spawn`."""
    smart_spawn_api_url: str | None = _right(None, _if_equal)

    @classmethod
    def of_sandbox(cls, settings: SandboxSettings) -> "Rights":
        """The rights that the sandbox's own settings give. The others keep their defaults."""
        given = {n: getattr(settings, n) for n in SETTINGS if n in SandboxSettings.model_fields}
        given["mount"] = [str(Mount.parse(each).resolved()) for each in settings.mount]
        return cls.from_json(given | {"sandbox": "none" if settings.sandbox == "none" else None})

    @classmethod
    def of(cls, settings: Settings) -> "Rights":
        given = {n: getattr(settings, n) for n in SETTINGS if n not in SandboxSettings.model_fields}
        for name in ("allow_tools", "deny_tools", "read_only_tools", "confirm_tools"):
            given[name] = sorted({each.lower() for each in given[name]})
        toolkits = (each.partition("=")[0].strip().lower() for each in settings.composio_toolkits)
        is_own_config = settings.mcp_config in (None, settings.home / "mcp.json")
        given |= {
            "allow_tools": [given["allow_tools"]] if settings.allow_tools else [],
            "composio_toolkits": list(toolkits),
            "composio_api_key": bool(settings.composio_api_key),
            "composio_base_url": settings.composio_base_url or "",
            "mcp_config": "" if is_own_config else settings.mcp_config,
        }
        return cls.from_json(given | cls.of_sandbox(settings).to_json())

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Rights":
        rights = cls(**{name: _hashable(value) for name, value in stored.items()})
        return rights & rights  # This gives equal rights one spelling.

    def to_json(self) -> dict[str, Any]:
        """Defaults are left out, so that a later release can add rights."""
        return {name: getattr(self, name) for name in self.differs_from(Rights())}

    def __and__(self, other: "Rights") -> "Rights":
        return _intersection(self, other)

    def exceeds(self, other: "Rights") -> list[str]:
        """The settings by which work with these rights could do more than with `other`."""
        return self.differs_from(self & other)

    def differs_from(self, other: "Rights") -> list[str]:
        return [name for name in NAMES if getattr(self, name) != getattr(other, name)]

    def unmet_by(self, process: "Rights", needs: Iterable[str]) -> list[str]:
        """Those of `needs` that keep `process` from doing work that was given these rights."""
        lost, forced = self.exceeds(process), process.exceeds(self)
        return [name for name in needs if name in lost or (name in forced and name in PROCESS_WIDE)]

    def inside_tool(self, name: str, uses: Iterable[str], mounts: Iterable[str] | None) -> "Rights":
        """The rights inside a saved tool. With `mounts` as None, it keeps all of these."""
        limit = replace(self, uses=((name, tuple(uses)),))
        return self & (limit if mounts is None else replace(limit, mount=tuple(mounts)))

    @functools.cached_property
    def of_jail(self) -> "Rights":
        """The part that a jail enforces. Work can share a jail if this is equal."""
        rights = Rights(**{name: getattr(self, name) for name in IN_JAIL})
        if self.dry_run and self.allow_network:
            # The jail gets the proxy instead, where the gate sees each request.
            hosts = _in_either(self.allow_host, ("localhost", "127.0.0.1"))
            rights = replace(rights, allow_network=False, allow_host=hosts)
        return replace(rights, dry_run=self.dry_run and any(self.folders.values()))

    def usable(self) -> "Rights":
        """Without the hosts and secrets that `uses` keeps the work from."""
        hosts = [each for each in self.allow_host if not self.barred_by(HostPattern.parse(each))]
        secrets = [
            each for each in self.secret if not self.barred_by(SecretGrant.parse(each).pattern)
        ]
        return replace(self, allow_host=tuple(hosts), secret=tuple(secrets))

    def barred_by(self, wanted: HostPattern) -> tuple[str, list[str]] | None:
        """The name and hosts of a saved tool around the work whose `uses` lacks that host."""
        for name, uses in self.uses:
            hosts = [entry.removeprefix(HOST) for entry in uses if entry.startswith(HOST)]
            if not any(HostPattern.parse(each).overlaps(wanted) for each in hosts):
                return name, hosts
        return None

    @functools.cached_property
    def folders(self) -> dict[Path, bool]:
        """The mounts and the workdir, each with whether code may write there."""
        workdir = {Path(self.workdir): True} if self.workdir else {}
        return dict(map(Mount.parse, self.mount)) | workdir

    def secrets_of(self, user: str | None) -> list[SecretGrant]:
        """With no user, those that everyone has."""
        return [grant for grant in map(SecretGrant.parse, self.secret) if grant.admits(user)]

    def hosts_of(self, user: str | None) -> list[HostPattern]:
        """The operator's hosts. A secret allows its host too."""
        of_secrets = (grant.pattern for grant in self.secrets_of(user))
        return list(dict.fromkeys([*map(HostPattern.parse, self.allow_host), *of_secrets]))

    def describe(self, name: str) -> str:
        """One setting as a person reads it, such as `--mount /data` or `no --read-only`."""
        is_set = name in self.to_json()
        if name == "composio_api_key":
            return "COMPOSIO_API_KEY" if is_set else "no COMPOSIO_API_KEY"
        is_said = is_set or name == "confirm"
        return shlex.join(self._flag(name)) if is_said else f"no {flag_name(name)}"

    def worker_command(self, beside: "Rights | None" = None) -> str:
        """The command line that starts a worker with these rights.

        It also undoes what `beside` has more, which may come from a variable or `settings.toml`.
        """
        names = [name for name in self.to_json() | (beside or self).to_json() if name in SETTINGS]
        key = ""
        if self.composio_api_key:
            names.remove("composio_api_key")
            key = "" if beside and beside.composio_api_key else "COMPOSIO_API_KEY=... "
        flags = [word for name in names for word in self._flag(name)]
        return key + shlex.join(["runwright", "worker", *flags])

    def _flag(self, name: str) -> list[str]:
        value = getattr(self, name)
        if name in ("composio_api_key", "sandbox") and not value:
            return [flag_name(name), "auto" if name == "sandbox" else ""]
        if isinstance(value, bool):
            return [flag_name(name if value else f"no_{name}")]
        if name == "allow_tools":
            value = min(value, key=len, default=())
        return [flag_name(name), ",".join(value) if isinstance(value, tuple) else value or ""]


NAMES = tuple(each.name for each in fields(Rights))
SETTINGS = tuple(name for name in NAMES if name not in ("uses", "dry_run"))


@functools.lru_cache(1024)
def _intersection(ours: Rights, theirs: Rights) -> Rights:
    return Rights(
        **{
            each.name: each.metadata["intersect"](*(getattr(r, each.name) for r in (ours, theirs)))
            for each in fields(Rights)
        }
    )


def _hashable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return str(value) if isinstance(value, Path) else value
