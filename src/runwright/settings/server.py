"""The MCP server and the web page."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, ByteSize, Field

from runwright.settings.group import MIB, AnyCase, CommaList, SettingsGroup


def _base_url(text: str) -> str:
    url = urlsplit(text := text.strip().rstrip("/"))
    if url.scheme not in ("http", "https") or not url.hostname or set("?#@ ") & set(text):
        raise ValueError("Give an address such as https://jobs.example.com")
    return text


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
        50, ge=0, description="Seconds until a call becomes an MCP task. At most --max-wait."
    )
    max_tasks_per_user: int = Field(
        100, ge=1, description="One user's MCP tasks that are working at once."
    )

    host: str = Field("127.0.0.1", description="The address that HTTP is served on.")
    port: int = Field(2150, ge=0, le=65535, description="Its port. 0 takes a free one.")
    public_url: Annotated[str, AfterValidator(_base_url)] | None = Field(
        None, description="The address in links and webhooks' URLs. Unset: --host and --port."
    )
    allowed_hosts: CommaList = Field(
        [], description="Names by which clients reach the server, besides loopback and --host."
    )
    allowed_origins: CommaList = Field(
        [], description="Origins of other sites that may send requests, as https://HOST[:PORT]."
    )
    body_limit: ByteSize = Field(
        ByteSize(16 * MIB), ge=1024, description="One HTTP request. On stdio, a notebook file more."
    )
    rate_limit: int = Field(
        6000, ge=1, description="HTTP requests a minute, for each user and each webhook."
    )
    drain_timeout: float = Field(
        30, ge=0, description="Seconds that calls and tasks get to finish after SIGTERM."
    )

    log_format: Annotated[Literal["auto", "text", "json"], AnyCase] = Field(
        "auto", description="Of logs, on stderr. auto is json for `serve --http` and `worker`."
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] | None = Field(
        None, description="Unset: info for `serve --http` and `worker`, else warning."
    )

    @property
    def base_url(self) -> str:
        """The address that links start with. It has no final slash."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return self.public_url or f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
