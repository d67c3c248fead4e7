"""Turns an async function of an `App` into a command."""

import asyncio
import contextlib
import functools
import gc
import inspect
import signal
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Concatenate

import typer

from runwright.app import App
from runwright.cli.logs import configure_logs
from runwright.settings import load_settings

TERMINATED = 128 + signal.SIGTERM


def with_app(
    function: Callable[Concatenate[App, ...], Coroutine[Any, Any, int | None]],
) -> Callable[..., None]:
    """The first parameter gets the app, and Typer fills the others. It may return an exit code.

    Ctrl-C, SIGTERM and SIGHUP cancel the function. The app is closed in every case.
    """

    async def run(app: App, options: dict[str, Any]) -> int | None:
        async with app:
            work = asyncio.create_task(function(app, **options))
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                    asyncio.get_running_loop().add_signal_handler(number, work.cancel)
            return await work

    @functools.wraps(function)
    def command(_context: typer.Context, **options: Any) -> None:
        settings = load_settings(**_context.obj)
        configure_logs(settings)
        try:
            exit_code = asyncio.run(run(App(settings), options))
        except asyncio.CancelledError:
            exit_code = TERMINATED
        raise typer.Exit(exit_code or 0)

    app_parameter, *others = inspect.signature(function, eval_str=True).parameters.values()
    parameters = [app_parameter.replace(name="_context", annotation=typer.Context), *others]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Imports make no garbage, so looking for it in them, now or later, only costs time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
