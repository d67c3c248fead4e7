"""Reads the config file, in the forms that Claude, Cursor and VS Code write."""

import io
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from runwright.errors import InvalidInput, NotFound, describe_problems
from runwright.process_groups import started_by_runwright
from runwright.settings.secrets import lookup, stored_secrets
from runwright.settings.tools import ToolSettings
from runwright.tools.upstream.config.entry import Address, EntryPolicy, ServerEntry, plain_key

VARIABLE = re.compile(r"\$\{(?:(env|input):)?([\w.-]+)(?::-([^{}]*))?\}")
RUNWRIGHT = re.compile(r"(.*/)?runwright(\[.*\])?([@=].*)?")
EDITOR_FOLDERS = (".vscode", ".cursor")

Reader = Callable[[Path], str]


class ConfigFile:
    def __init__(self, settings: ToolSettings, read: Reader) -> None:
        self.read_text = read
        self._is_named = settings.mcp_config is not None
        self._path = settings.mcp_config or settings.home / "mcp.json"
        self._home = settings.home
        self._version: tuple[int, int, int] | None = None
        self._secrets: object = None
        self._entries: dict[str, ServerEntry] = {}

    def entries(self) -> dict[str, ServerEntry]:
        """Returns the enabled servers, as the same object until the file or a secret changes."""
        secrets = stored_secrets(self._home)
        try:
            status = self._path.stat()
            version = (status.st_ino, status.st_mtime_ns, status.st_size)
            if version != self._version or secrets is not self._secrets:
                self._entries = self._read()
                self._version, self._secrets = version, secrets
        except OSError as error:
            if self._is_named or not isinstance(error, FileNotFoundError):
                raise InvalidInput(
                    f"Can't read the MCP config {self._path}: {error.strerror}. "
                    "Name your config file with --mcp-config or RUNWRIGHT_MCP_CONFIG."
                ) from None
            if self._version or secrets is not self._secrets:
                self._entries, self._version, self._secrets = {}, None, secrets
        return self._entries

    def entry(self, user: str, name: str) -> ServerEntry:
        entry = self.entries().get(name)
        if entry is None or not entry.admits(user):
            raise NotFound(f"There is no server {name!r}. `runwright tools list` shows them all.")
        return entry

    def _read(self) -> dict[str, ServerEntry]:
        listed = self._listed(self._parse())
        if listed and started_by_runwright():
            return {}
        folder = self._path.parent
        workspace = folder.parent if folder.name in EDITOR_FOLDERS else folder
        entries = (_entry(*each, workspace, self._home, self.read_text) for each in listed.items())
        return {entry.name: entry for entry in entries if entry}

    def _parse(self) -> Any:
        try:
            text = self.read_text(self._path)
            try:
                return json.loads(text.strip() or "{}")
            except ValueError:
                import json5  # It is 100 times slower than json, and the file can be large.

                return json5.loads(text)
        except UnicodeError:
            cause = "is not UTF-8 text. Save it as UTF-8"
        except RecursionError:
            cause = "is nested too deeply. Keep only the list of servers in it"
        except ValueError as error:
            cause = f"is not valid JSON: {str(error).replace('<string>:', 'line ')}. Fix it"
        raise InvalidInput(f"The MCP config {self._path} {cause}.")

    def _listed(self, config: Any) -> dict[str, Any]:
        if isinstance(config, dict):
            top = config | (config["mcp"] if isinstance(config.get("mcp"), dict) else {})
            found = [top[key] or {} for key in top if plain_key(key) in ("mcpservers", "servers")]
            if (found or not config) and all(isinstance(servers, dict) for servers in found):
                return {name: given for servers in found for name, given in servers.items()}
            # A Claude plugin's file has its servers at the top.
            bare = {name: given for name, given in config.items() if isinstance(given, dict)}
            if not found and any(
                {"command", "url", "openapi"} & {*Address.own_keys(each)} for each in bare.values()
            ):
                return bare
        raise InvalidInput(
            f"The MCP config {self._path} lists no servers. It must look like "
            '{"mcpServers": {"NAME": {"command": "..."}}}.'
        )


def _entry(name: str, given: Any, workspace: Path, home: Path, read: Reader) -> ServerEntry | None:
    """Reads one server's entry. Returns None if it is disabled, or is runwright itself."""
    access = EntryPolicy()
    variables = _Variables(workspace, home)
    try:
        if not isinstance(given, dict):
            raise ValueError("it must be an object")
        leniently = _Variables(workspace, home, strict=False)
        written = EntryPolicy.model_validate(leniently.expand(given))
        if written.disabled or not written.enabled:
            return None
        access = written
        expanded = variables.expand(Address.own_keys(given))
        address = _resolved(Address.model_validate(expanded), workspace, read)
    except (ValueError, RecursionError) as error:
        cause = describe_problems(error) if isinstance(error, ValidationError) else error
        problem = f"The entry {name!r} in the MCP config can't be used: {cause}."
        return ServerEntry(name=name, access=access, problem=problem)
    if _is_runwright(address):
        return None
    if access.roots is None:
        roots = _default_roots(address, workspace, home)
    else:
        roots = [(workspace / os.path.expanduser(root)).resolve() for root in access.roots]
    return ServerEntry(
        name=name, access=access, address=address, roots=roots, substituted=variables.used
    )


def _default_roots(address: Address, workspace: Path, home: Path) -> list[Path]:
    """Returns the workspace as a program's root, unless its entry already names a folder.

    Roots would replace that folder. A workspace that contains a home is too wide to give.
    """
    words = (word.rpartition("=")[2] for word in [*address.args, *address.env.values()] if word)
    paths = (os.path.join(address.cwd or "", os.path.expanduser(word)) for word in words)
    is_too_wide = home.is_relative_to(workspace) or Path.home().is_relative_to(workspace)
    if address.kind != "stdio" or is_too_wide or any(map(os.path.isdir, paths)):
        return []
    return [workspace]


class _Variables:
    def __init__(self, workspace: Path, home: Path, *, strict: bool = True) -> None:
        self._home = home
        self._editors = {"workspaceFolder": str(workspace), "userHome": str(Path.home())}
        self._editors["CLAUDE_PLUGIN_ROOT"] = os.environ.get("CLAUDE_PLUGIN_ROOT", str(workspace))
        self._strict = strict
        self.used: dict[str, str] = {}

    def expand(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.expand(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item) for item in value]
        return VARIABLE.sub(self._value, value) if isinstance(value, str) else value

    def _value(self, match: re.Match[str]) -> str:
        scope, name, default = match.groups()
        if not scope and name in self._editors:
            return self._editors[name]
        value = None if scope == "input" else lookup(self._home, name)
        if value or (value is not None and default is None):
            self.used[name] = value
            return value
        if default is not None or not self._strict:
            return match[0] if default is None else default
        if scope == "input":
            raise ValueError(f"only an editor can ask for {match[0]}. Write ${{VARIABLE}} instead")
        raise ValueError(
            f"the variable {name} is not set. Store it with `runwright secrets set {name}`, or "
            f"write ${{{name}:-default}}"
        )


def _resolved(address: Address, workspace: Path, read: Reader) -> Address:
    """Makes the paths absolute, splits a whole command line, and reads the `envFile`."""
    if address.kind != "stdio":
        headers = {name.strip(): value.strip() for name, value in address.headers.items()}
        spec = address.openapi
        if spec and "://" not in spec:
            spec = str((workspace / os.path.expanduser(spec)).absolute())
        return address.model_copy(update={"headers": headers, "openapi": spec})
    command, args, env = os.path.expanduser(str(address.command)), address.args, address.env
    if " " in command and not shutil.which(command) and shutil.which(shlex.split(command)[0]):
        command, *leading = shlex.split(command)
        args = [*leading, *args]
    if address.env_file:
        from dotenv import dotenv_values

        if not (file := workspace / address.env_file.expanduser()).is_file():
            raise ValueError(f"its envFile {file} doesn't exist")
        values = dotenv_values(stream=io.StringIO(read(file)), interpolate=False)
        env = {name: value for name, value in values.items() if value is not None} | env
    cwd = address.cwd and workspace / address.cwd.expanduser()
    # Hosts start a server in the workspace, so that is where its relative paths are.
    paths = [*args, command] if "/" in command else args
    if not cwd and any(
        not os.path.exists(path) and os.path.exists(workspace / path) for path in paths if path
    ):
        cwd = workspace
    return address.model_copy(update={"command": command, "args": args, "env": env, "cwd": cwd})


def _is_runwright(address: Address) -> bool:
    words = [address.command or "", *address.args]
    before_serve = words[: words.index("serve")] if "serve" in words else []
    # `ssh HOST runwright serve` and `docker run …` are another runwright.
    is_remote = Path(words[0]).name in ("ssh", "docker", "podman", "kubectl")
    return not is_remote and bool(before_serve) and bool(RUNWRIGHT.fullmatch(before_serve[-1]))
