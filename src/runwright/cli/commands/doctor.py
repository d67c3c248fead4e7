"""`runwright doctor`."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from importlib import metadata
from typing import Annotated, Literal

import typer

from runwright import tracing
from runwright.app import App
from runwright.cli.output import JsonFlag, print_json, print_table
from runwright.cli.running import with_app
from runwright.clock import local_time
from runwright.errors import RunwrightError, Unavailable
from runwright.models.accounts import NO_BUDGET_BINDS
from runwright.models.prices import format_usd
from runwright.sandbox.access import is_exposed
from runwright.sandbox.node import find_node
from runwright.settings.hosts import SecretGrant
from runwright.store.files import create_home

command = typer.Typer(add_completion=False)

Status = Literal["ok", "unchecked", "warning", "failed"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    """A warning is for an optional part, and leaves the exit code at 0."""
    detail: str


@command.command()
@with_app
async def doctor(
    app: App,
    live: Annotated[
        bool,
        typer.Option(
            "--live",
            help="Also make one tiny paid model call, and check the wrappers against Composio.",
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> int:
    """Say which jail is in use, what is missing, and how to fix it."""
    # Each group of checks, with the status that it gets if it raises.
    groups: dict[str, tuple[AsyncIterator[Check], Status]] = {
        "home": (_home(app), "failed"),
        "database": (_database(app), "failed"),
        "sandbox": (_sandbox(app), "failed"),
        "node": (_node(app), "warning"),
        "model provider": (_provider(app), "warning"),
        "mcp servers": (_servers(app), "failed"),
        "approvals": (_approvals(app), "warning"),
        "schedules": (_schedules(app), "warning"),
        "incidents": (_incidents(app), "failed"),
        "notifications": (_notifications(app), "failed"),
        "traces": (_traces(), "warning"),
        "mcp_agent": (_import_name(), "warning"),
    }
    if app.settings.python or app.settings.packages:
        groups["python"] = (_python(app), "failed")
    if app.settings.allow_host or app.settings.secret:
        groups["network"] = (_network(app), "failed")
    if app.settings.oidc_issuer:
        groups["sign-in"] = (_sign_in(app), "failed")
    if live:
        has_models, has_composio = app.models.provider.configured, app.settings.composio_api_key
        groups["model call"] = (_model_call(app), "failed" if has_models else "warning")
        groups["composio"] = (_wrappers(app), "failed" if has_composio else "warning")
    checks: list[Check] = []
    for name, (group, status) in groups.items():
        try:
            async for check in group:
                checks.append(check)
        except RunwrightError as error:
            checks.append(Check(name, status, str(error)))
    healthy = all(check.status != "failed" for check in checks)
    if as_json:
        print_json({"ok": healthy, "checks": checks})
    else:
        print_table(["check", "status", "detail"], [(c.name, c.status, c.detail) for c in checks])
    return 0 if healthy else 1


async def _home(app: App) -> AsyncIterator[Check]:
    home = create_home(app.settings)
    if not os.access(home, os.W_OK):
        raise Unavailable(f"{home} is read-only. Set RUNWRIGHT_HOME to a folder of your own.")
    yield Check("home", "ok", str(home))


async def _database(app: App) -> AsyncIterator[Check]:
    page = await app.notebooks.search(app.settings.user, limit=1)
    where = app.db.url.set(query={})
    yield Check("database", "ok", f"{where}, with {page.total} notebook(s)")


async def _sandbox(app: App) -> AsyncIterator[Check]:
    jail = await app.sandbox.jail()
    if jail.name == "none":
        detail = "none: code runs with no protection. Unset RUNWRIGHT_SANDBOX."
        yield Check("sandbox", "warning", detail)
    else:
        yield Check("sandbox", "ok", f"{jail.name} is in use")
    for name, problem in (await app.sandbox.check_jails()).items():
        if name != jail.name:
            status: Status = "warning" if problem else "ok"
            yield Check(f"jail {name}", status, problem or "works, not in use")


async def _python(app: App) -> AsyncIterator[Check]:
    python = (await app.sandbox.notebook_environment()).python
    detail = f"{python.version} at {python.executable}" if python else "runwright's own"
    if packages := app.settings.packages:
        detail += f", with {', '.join(packages)}"
    yield Check("python", "ok", detail)


async def _network(app: App) -> AsyncIterator[Check]:
    """Check the allowed hosts and secrets, without connecting to any host."""
    from runwright.network.secrets import read_secret

    settings = app.settings
    has_loopback = (await app.sandbox.jail()).name == "bubblewrap"
    hosts = ", ".join(map(str, app.rights.hosts_of(settings.user))) or "no host for this user"
    clients = "through the proxy" if has_loopback else "Python's clients through the proxy"
    way = "with fetch" if settings.allow_network else f"with fetch, or {clients}"
    yield Check("network", "ok", f"{hosts}, {way}")
    for grant in settings.secret:
        try:
            read_secret(settings.home, grant.partition("@")[0])
        except Unavailable as error:
            yield Check(f"secret {grant}", "failed", str(error))
        else:
            yield Check(f"secret {grant}", *await _last_word_on(app, SecretGrant.parse(grant)))


async def _last_word_on(app: App, grant: SecretGrant) -> tuple[Status, str]:
    """Say what its host last made of a key. It may have been revoked since, so it is never ok."""
    if (reply := await app.incidents.last_request(app.settings.user, grant)) is None:
        return "unchecked", "is set. Only its host can tell whether it is valid."
    when = local_time(reply.started_at)
    said = f"{reply.server} answered the last request, at {when}, with HTTP {reply.status}."
    if reply.status not in (401, 403):
        return "unchecked", f"is set. {said}"
    fix = f"If it was revoked, store a new one with `runwright secrets set {grant.name}`."
    return "failed" if reply.status == 401 else "warning", f"{said} {fix}"


async def _node(app: App) -> AsyncIterator[Check]:
    node = await asyncio.to_thread(find_node, app.settings)
    yield Check("node", "ok", f"{node.version} at {node.executable}")
    try:
        yield Check("npm", "ok", str(node.npm))
    except Unavailable as error:
        yield Check("npm", "warning", str(error))


async def _provider(app: App) -> AsyncIterator[Check]:
    models = await app.models.catalogue.all()
    key = "a key is set, which --live tries" if app.settings.openrouter_api_key else "no key is set"
    yield Check("model provider", "ok", f"{len(models)} model(s); {key}")
    if unpriced := [model.id for model in models if model.price_is_assumed]:
        detail = f"{len(unpriced)} model(s), such as {unpriced[0]}. {NO_BUDGET_BINDS}"
        yield Check("model prices", "warning", detail)


async def _model_call(app: App) -> AsyncIterator[Check]:
    started = time.monotonic()
    reply = await app.models.test_call(app.settings.user)
    answered = f"{reply.model} answered in {time.monotonic() - started:.1f} s"
    if reply.unpriced:
        yield Check("model call", "ok", f"{answered}; it has no price")
    elif reply.prompt_tokens:
        yield Check("model call", "ok", f"{answered}, for {format_usd(reply.cost_usd)}")
    else:
        detail = f"{answered}, and counted no tokens. Such calls are booked at their worst case."
        yield Check("model call", "warning", detail)


async def _wrappers(app: App) -> AsyncIterator[Check]:
    from runwright.tools.composio.wrapper import wrapped_providers

    for provider in wrapped_providers():
        for found in await app.tools.providers.compare_wrappers(provider):
            status: Status = "ok"
            detail = "fits Composio's schema"
            if found.problems:
                status = "failed"
                detail = (
                    f"{'; '.join(found.problems)}. Until runwright is updated, use Composio's own "
                    f"tools: RUNWRIGHT_COMPOSIO_TOOLKITS={provider}."
                )
            elif found.unlisted_fields:
                status = "warning"
                detail += f", which lacks {', '.join(found.unlisted_fields)}. Leave those unset."
            yield Check(found.wrapper, status, detail)


async def _servers(app: App) -> AsyncIterator[Check]:
    servers = await app.tools.for_user(app.settings.user).servers(fresh=True)
    statuses: dict[str, Status] = {"ready": "ok", "failed": "failed"}
    for server in servers:
        yield Check(
            f"server {server.name}",
            statuses.get(server.state, "warning"),
            server.problem or f"{server.tools} tool(s)",
        )
        for warning in server.briefly().warnings or ():
            yield Check(f"server {server.name}", "warning", warning)
    if not servers:
        detail = "none are configured. List them in the home's mcp.json, or use --mcp-config."
        yield Check("mcp servers", "ok", detail)


async def _approvals(app: App) -> AsyncIterator[Check]:
    user, mode = app.settings.user, app.settings.confirm
    if unasked := await app.tools.for_user(user).unasked_writes():
        detail = (
            f"{len(unasked)} tool(s) that may write go out unasked, such as {unasked[0]}. "
            "Remove --confirm off, and they wait for you."
        )
        yield Check("approvals", "warning", detail)
    elif mode == "off" and (app.settings.allow_host or app.settings.secret):
        detail = "HTTP requests that write go out unasked. Remove --confirm off, and they wait."
        yield Check("approvals", "warning", detail)
    elif mode == "off":
        detail = "--confirm is off, so the writes of a server that you add would go out unasked"
        yield Check("approvals", "ok", detail)
    else:
        waiting, rules = await app.approvals.pending_ids(user), await app.approvals.rules(user)
        detail = f"--confirm {mode}: {len(waiting)} waiting, {len(rules)} rule(s) that always allow"
        yield Check("approvals", "ok", detail)
    if mode != "off" and (app.settings.allow_network or app.settings.sandbox == "none"):
        detail = "Code has the network (--allow-network, or no sandbox), and uses it unasked."
        yield Check("approvals", "warning", detail)
    config = app.settings.mcp_config
    if config and is_exposed(app.settings, config):
        detail = f"Code can edit {config}, for the next start. Move it out of the mounted folder."
        yield Check("approvals", "warning", detail)


async def _schedules(app: App) -> AsyncIterator[Check]:
    active = [x for x in await app.schedules.all(app.settings.user) if x.state == "active"]
    for each in (each for each in active if each.notice):
        yield Check("schedules", "warning", f"{each.schedule_id} ({each.tool}): {each.notice}")
    if active and not any(each.notice for each in active):
        yield Check("schedules", "ok", f"{len(active)} active, and all can fire")


async def _incidents(app: App) -> AsyncIterator[Check]:
    found = await app.incidents.status(app.settings.user)
    for each in found.incidents:
        yield Check("incidents", "failed", f"{each.title}. {each.cause} {each.fix}")
    if found.ok:
        yield Check("incidents", "ok", "none is open")


async def _notifications(app: App) -> AsyncIterator[Check]:
    from runwright.alerts.channels import NotDelivered, check_apprise_url

    for number, url in enumerate(app.settings.notify, 1):
        try:
            await asyncio.to_thread(check_apprise_url, url.get_secret_value())
            yield Check(f"--notify {number}", "unchecked", "`runwright notify test` tries it")
        except NotDelivered as error:
            yield Check(f"--notify {number}", "failed", f"It {error}.")
    if not app.settings.notify and await app.schedules.all(app.settings.user):
        detail = "Without --notify, no message tells you when a job fails."
        yield Check("notifications", "warning", detail)


async def _sign_in(app: App) -> AsyncIterator[Check]:
    from runwright.web.oidc.sign_in import SignIn

    provider = SignIn(app.settings, app.settings.public_url)
    async with contextlib.aclosing(provider.issuer):
        for problem in provider.warnings():
            yield Check("sign-in", "failed", problem)
        keys, gaps = await provider.issuer.check()
    detail = f"{provider.issuer.url} has {keys} key(s). Tokens must be JWTs for {provider.resource}"
    yield Check("sign-in", "ok", detail)
    for gap in gaps:
        yield Check("sign-in", "warning", gap)


async def _traces() -> AsyncIterator[Check]:
    if tracing.start(owns_process=True):
        yield Check("traces", "unchecked", "are sent over OTLP. The log says if that fails.")


async def _import_name() -> AsyncIterator[Check]:
    if next(iter(metadata.distributions(name="mcp-agent")), None):
        raise Unavailable(
            "The unrelated package mcp-agent is installed, and has the same import name as "
            f"runwright's mcp_agent. Give each an environment of its own, not {sys.prefix}."
        )
    yield Check("mcp_agent", "ok", "no other package has this import name")
