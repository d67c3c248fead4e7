"""Makes every setting a flag of every command, and knows which ones each command uses."""

import argparse
import re
import sys
from collections.abc import Collection
from typing import Any, get_origin

from pydantic import ByteSize

from runwright.errors import InvalidInput
from runwright.rights import SETTINGS
from runwright.settings import Settings, flag_name, variable_names
from runwright.settings.core import CoreSettings
from runwright.settings.sign_in import SignInSettings

_RIGHTS = ("mount", "workdir", "allow_host", "secret", "mcp_config", "read_only", "confirm")
_MODELS = ("default_model", "openrouter_base_url", "reasoning_effort")
_STORAGE = ("home", "database_url", "user")
SETTINGS_IN_HELP: dict[str, tuple[str, ...]] = {
    "apply": (*_RIGHTS, "database_url", "user"),
    "approvals": _STORAGE,
    "ask": (*_MODELS, "mount", "max_usd_per_run", "run_timeout_seconds"),
    "backup": ("home", "database_url"),
    "connect": ("user", "composio_toolkits", "sign_in_timeout"),
    "disconnect": ("user",),
    "do": ("planner_model", "openrouter_base_url", *_RIGHTS, "allow_tools", "deny_tools"),
    "doctor": ("home", "database_url", "sandbox", "python", "node", "mcp_config"),
    "eval": (*_MODELS, "max_usd_per_run", "eval_workers", "eval_significance"),
    "export": _STORAGE,
    "login": ("mcp_config", "user", "sign_in_timeout"),
    "models": ("openrouter_base_url", "model_prices"),
    "notify": ("notify", "approve_via", "heartbeat_url", "webhook_url", "public_url"),
    "restore": ("home", "database_url"),
    "run": ("cell_timeout", "memory_limit", "python", "packages", *_RIGHTS),
    "runs": _STORAGE,
    "schedules": _STORAGE,
    "schedules add": (*_RIGHTS, "max_usd_per_firing"),
    "schedules edit": _RIGHTS,
    "secrets": ("home",),
    "serve": ("toolsets", *_RIGHTS, "python", "host", "port", "oidc_issuer"),
    "service": ("home",),
    "service install": ("home", *_RIGHTS, "host", "port"),
    "settings": ("home",),
    "status": _STORAGE,
    "token": ("home", "database_url"),
    "tools": _STORAGE,
    "tools call": ("mcp_config", "tool_timeout", "mount", "allow_host", "secret"),
    "tools declarations": ("mcp_config", "read_only", "allow_tools", "deny_tools"),
    "tools list": ("mcp_config", "read_only", "allow_tools", "deny_tools"),
    "tools repair": ("planner_model", "openrouter_base_url", *_RIGHTS),
    "tools save": (*_RIGHTS, "python", "saved_timeout"),
    "tools search": ("mcp_config", "read_only", "tool_search"),
    "tools test": (*_RIGHTS, "python", "max_usd_per_firing"),
    "web": ("host", "port", *_STORAGE, "mount", "mcp_config"),
    "worker": (*_RIGHTS, "database_url", "max_parallel_runs", "drain_timeout", "log_format"),
}
"""The settings that each command's `--help` shows. A group's serve its unlisted subcommands."""

_MCP = ("serve", "serve --http")
_PAGE = ("serve --http", "web", "service run")
_SERVING = (*_MCP, "web", "worker", "service run")
_ONLY_FOR = {
    " ".join(SignInSettings.model_fields.keys() - CoreSettings.model_fields): ("serve --http",),
    "toolsets list_saved_tools structured_results progress_interval task_after max_wait": _MCP,
    "allowed_hosts allowed_origins rate_limit event_limit web_session_days": _PAGE,
    "keep_runs_days max_waiting_events": _SERVING,
    "heartbeat_url": (*_SERVING, "notify test"),
    "max_schedule_failures": (*_SERVING, "schedules run", "runs show"),
    "planner_model planner_protocol": (*_SERVING, "do", "tools repair", "runs show"),
}
"""The settings that few commands use, each with those commands."""
_TAKES_ALL = ("settings", "doctor", "service install")
_RUNS_NO_CODE = re.compile(
    r"status|token .*|approvals .*|runs (list|cancel|prune)|schedules (?!run).*"
    r"|tools (history|show|versions|state|delete)|service (status|uninstall)"
)
_WITHOUT_CODE = (
    "log_format log_level host port public_url pass_env tool_record_days saved_state_limit "
    "approval_size_limit task_limit max_schedules max_firings_per_day max_usd_per_firing "
    "max_usd_per_run"
)
"""What a command that runs no code uses, besides the core settings."""
_WITH_RIGHTS = ("schedules add", "schedules edit", "schedules list")


def note_unused_flags(command: str, typed: Collection[str]) -> None:
    """Names each setting that is typed on a command which doesn't use it.

    That is no error, since a script may give all commands the same flags.
    """
    unused = {
        x for names, users in _ONLY_FOR.items() if command not in users for x in names.split()
    }
    if _RUNS_NO_CODE.fullmatch(command):
        used = {*CoreSettings.model_fields, *_WITHOUT_CODE.split()}
        unused |= {*typed} - used - {*(SETTINGS if command in _WITH_RIGHTS else ())}
    if command == "serve" and "oidc_issuer" in typed:
        raise InvalidInput("--oidc-issuer signs users in over HTTP. Add --http, or leave it out.")
    for name in () if command in _TAKES_ALL else typed:
        if name in unused:
            note = f"has no effect on `{command}`. {_where_to_give(name)}"
        elif name in ("host", "port") and command in ("serve", "worker"):
            note = f"only changes links, since `{command}` opens no port. `serve --http` does."
        else:
            continue
        print(f"runwright: {flag_name(name)} {note}", file=sys.stderr)


def _where_to_give(name: str) -> str:
    if name in SETTINGS:
        return "A job gets its rights from `schedules add` or `schedules edit`."
    if name in Settings.secret_fields().values():
        return f"To keep it, run `runwright secrets set {variable_names(name)[0]}`."
    return "To keep it, put it in settings.toml."


def settings_in_help(command: str) -> list[tuple[str, str, str | None]]:
    """Return the flag, default and description of the main settings of, say, `tools call`."""
    names = SETTINGS_IN_HELP.get(command) or SETTINGS_IN_HELP[command.split()[0]]
    fields = {name: Settings.model_fields[name] for name in names}
    return [
        (flag_name(name), readable(field.get_default(call_default_factory=True)), field.description)
        for name, field in fields.items()
    ]


def readable(value: object) -> str:
    """Format a setting's value for a table."""
    if isinstance(value, ByteSize):
        return value.human_readable()
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value in (None, {}) else str(value)


def split_settings(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Split a command line into the settings, by field name, and the command's own arguments."""
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    for name, field in Settings.model_fields.items():
        if field.annotation is bool:
            parser.add_argument(flag_name(name), action=argparse.BooleanOptionalAction)
        else:
            repeats = get_origin(field.annotation) is list
            parser.add_argument(flag_name(name), action="append" if repeats else "store")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    try:
        overrides, rest = parser.parse_known_args(arguments[:end])
    except argparse.ArgumentError as error:
        raise InvalidInput(f"Bad flag {error.argument_name}: {error.message}.") from None
    # An empty flag undoes an optional setting that a variable or the file gives.
    unset = {
        name: None
        for name, value in vars(overrides).items()
        if value == "" and name in SETTINGS and Settings.model_fields[name].default is None
    }
    return vars(overrides) | unset, rest + arguments[end:]
