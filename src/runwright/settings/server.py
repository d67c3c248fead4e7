"""The MCP server and the web page."""

from typing import Annotated, Literal

from pydantic import ByteSize, Field

from runwright.settings.group import MIB, AnyCase, CommaList, SettingsGroup


class ServerSettings(SettingsGroup):
    toolsets: CommaList = Field(
        [], description="Toolsets to serve: notebooks, code, runs, agent, saved. Unset: all."
    )
    progress_interval: float = Field(
        2, gt=0, description="Most seconds between progress notifications of a long call."
    )
    # Gemini CLI cuts a result at 40,000 characters, and Claude Code moves one of 50,000 to a file.
    result_limit: int = Field(
        39_000, ge=2000, description="Characters of a result with code's output."
    )
    structured_results: Annotated[Literal["auto", "on", "off"], AnyCase] = Field(
        "auto", description="Send structuredContent. auto is off for hosts that then drop images."
    )
    task_ttl: float = Field(
        86_400, gt=0, description="Seconds that an MCP task is kept once it has ended."
    )
    task_after: float = Field(
        0.25, ge=0, description="Seconds until a call becomes a task, under the tasks extension."
    )
    max_tasks_per_user: int = Field(
        100, ge=1, description="One user's MCP tasks that are working at once."
    )

    host: str = Field("127.0.0.1", description="The address that HTTP is served on.")
    port: int = Field(2150, ge=0, le=65535, description="Its port. 0 takes a free one.")
    allowed_hosts: CommaList = Field(
        [], description="Names by which clients reach the server, besides loopback and --host."
    )
    allowed_origins: CommaList = Field(
        [], description="Origins of other sites that may send requests, as https://HOST[:PORT]."
    )
    body_limit: ByteSize = Field(
        ByteSize(16 * MIB), ge=1024, description="One HTTP request. On stdio, a notebook file more."
    )
    rate_limit: int = Field(6000, ge=1, description="HTTP requests a minute, for each user.")
    drain_timeout: float = Field(
        30, ge=0, description="Seconds that calls and tasks get to finish after SIGTERM."
    )

    log_format: Annotated[Literal["auto", "text", "json"], AnyCase] = Field(
        "auto", description="Of logs, on stderr. auto is json for `serve --http` and `worker`."
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] | None = Field(
        None, description="Unset: info for `serve --http` and `worker`, else warning."
    )
