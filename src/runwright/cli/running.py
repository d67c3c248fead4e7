"""Sets up the process for a command: its settings, logs, `App` and signal handlers."""

import asyncio
import contextlib
import functools
import gc
import inspect
import json
import logging
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from datetime import UTC, datetime
from typing import Any, Concatenate

import typer
from pydantic import BaseModel

from runwright import tracing
from runwright.app import App
from runwright.settings import Settings, load_settings
from runwright.settings.server import ServerSettings

TERMINATED = 128 + signal.SIGTERM
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


def with_app(
    function: Callable[Concatenate[App, ...], Coroutine[Any, Any, int | None]],
) -> Callable[..., None]:
    """Turn an async function of an `App` into a Typer command.

    Typer fills the other parameters, and the function may return an exit code. Ctrl-C, SIGTERM and
    SIGHUP cancel the function. The app is always closed.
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
        tracing.set_up(owns_process=True)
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


def blocking_settings(context: typer.Context) -> Settings:
    """Set up a command that has no event loop. SIGTERM lets it clean up, as Ctrl-C does."""
    settings = load_settings(**context.obj)
    configure_logs(settings)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))
    return settings


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Makes heavy imports quicker, and exempts their objects from garbage collection.

    The models that they define get their validators on first use. The MCP SDK has hundreds, of
    which a process needs a few.
    """
    usual = BaseModel.model_config
    BaseModel.model_config = usual | {"defer_build": True}
    gc.disable()
    try:
        yield
    finally:
        BaseModel.model_config = usual
        gc.freeze()
        gc.set_threshold(20_000)  # Python's own 700 would slow the imports that come later.
        gc.enable()


class _JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON, with its `extra` values as fields."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure_logs(settings: ServerSettings, *, service: bool = False) -> None:
    """Send logs to stderr. An unattended `service` defaults to JSON lines at the info level."""
    as_json = settings.log_format == "json" or (settings.log_format == "auto" and service)
    level = (settings.log_level or ("info" if service else "warning")).upper()
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else logging.Formatter("%(message)s"))
    # Libraries stay at warnings: below that they log URLs and bodies, which may hold secrets.
    logging.basicConfig(
        handlers=[handler], level="ERROR" if level == "ERROR" else "WARNING", force=True
    )
    logging.getLogger("runwright").setLevel(level)
    logging.captureWarnings(True)
