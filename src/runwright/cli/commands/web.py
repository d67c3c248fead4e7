"""`runwright web`."""

import asyncio
import contextlib
import os
import sys
import threading
import webbrowser
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.running import with_app
from runwright.cli.service.record import running_service

command = typer.Typer(add_completion=False)


@command.command()
@with_app
async def web(
    app: App,
    browser: Annotated[bool, typer.Option(help="Open the link in your browser.")] = True,
) -> None:
    """Open the web page for this home: notebooks, runs, spending and tools.

    It prints a link that signs you in, once. If the service is running, the link leads to its page.
    """
    settings, service = app.settings, running_service(app.settings.home)
    wants_own = settings.source_of("port") == "flag" or settings.source_of("host") == "flag"
    is_at_our_port = service and service.url.endswith(f":{settings.port}")
    if service and service.user == settings.user and (is_at_our_port or not wants_own):
        from runwright.web.access import Access

        print("This link signs you in to the service's page, once.", file=sys.stderr)
        print(link := service.url + await Access(app, is_local=True).new_link(), flush=True)
        if browser and _has_screen():
            webbrowser.open(link)
        return
    from runwright.server.http.listener import listening
    from runwright.web.application import web_page
    from runwright.web.site import Site

    site = Site(app, is_local=True)
    with contextlib.suppress(asyncio.CancelledError):  # A signal is the normal way to stop.
        async with listening(web_page(site), app.settings) as url:
            link = url + await site.access.new_link()
            print("This link signs you in, once. Ctrl-C stops the page.", file=sys.stderr)
            print(link, flush=True)
            if browser and _has_screen():
                threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
            await app.presence.announce_webhooks()
            await app.runs.start()
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.get_running_loop().create_future()
            await app.finish_writes()


def _has_screen() -> bool:
    """Say whether a graphical browser can open. A text browser would use the link up."""
    return sys.platform != "linux" or any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
