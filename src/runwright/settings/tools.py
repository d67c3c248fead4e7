"""Other MCP servers, Composio and tool policy."""

from typing import Annotated, Literal

from pydantic import ByteSize, Field, SecretStr

from runwright.settings.core import CoreSettings
from runwright.settings.group import KIB, MIB, AnyCase, CommaList, UserPath

SearchMethod = Annotated[Literal["auto", "keyword", "hybrid"], AnyCase]


class ToolSettings(CoreSettings):
    mcp_config: UserPath | None = Field(
        None, description="The file that lists your MCP servers. Unset: mcp.json in the home."
    )
    read_only: bool = Field(False, description="Offer only tools that are marked as read-only.")
    read_only_tools: CommaList = Field(
        [],
        description="Tools that only read, though their server doesn't say so: SERVER.TOOL globs.",
    )
    allow_tools: CommaList = Field([], description="Offer only these tools: SERVER.TOOL globs.")
    deny_tools: CommaList = Field([], description="Never offer these tools: SERVER.TOOL globs.")

    tool_timeout: float = Field(300, gt=0, description="Seconds for one tool call.")
    tool_connect_timeout: float = Field(
        30, gt=0, description="Seconds for a server to start and list its tools."
    )
    tool_list_wait: float = Field(
        10, gt=0, description="Seconds that a search waits for one server when others are ready."
    )
    tool_list_ttl: float = Field(
        86_400, ge=0, description="Seconds for which a search trusts a stored list of tools."
    )
    tool_result_limit: ByteSize = Field(ByteSize(32 * MIB), ge=KIB, description="A tool's result.")
    max_tools_per_server: int = Field(20_000, ge=1, description="Tools that one server may list.")
    tool_record_days: float = Field(90, gt=0, description="Days to keep the record of a call.")

    tool_search: SearchMethod = Field(
        "auto", description="How tools are ranked. auto is hybrid if the extra `semantic` is there."
    )
    embedding_model: str = Field(
        "Xenova/all-MiniLM-L6-v2",
        description="The ONNX model for hybrid search: a Hugging Face name, or a folder.",
    )
    embedding_wait: float = Field(
        30, ge=0, description="Seconds until auto searches by keyword while tools are embedded."
    )
    oauth_client_metadata_url: str | None = Field(
        None,
        pattern=r"^https://[^/]+/.+",
        description="The URL of your Client ID Metadata Document, for `runwright login`.",
    )
    sign_in_timeout: float = Field(300, gt=0, description="Seconds to finish a browser sign-in.")

    composio_api_key: SecretStr | None = Field(
        None, validation_alias="COMPOSIO_API_KEY", description="The key for Slack and Gmail."
    )
    composio_base_url: str | None = Field(
        None,
        pattern=r"^https?://[^/]",
        validation_alias="COMPOSIO_BASE_URL",
        description="Composio's address. Unset: the SDK's default.",
    )
    composio_gmail_auth_config_id: str | None = Field(
        None,
        validation_alias="COMPOSIO_GMAIL_AUTH_CONFIG_ID",
        description="The auth config for Gmail. Unset: your Composio project's newest.",
    )
    composio_slack_auth_config_id: str | None = Field(
        None,
        validation_alias="COMPOSIO_SLACK_AUTH_CONFIG_ID",
        description="The auth config for Slack. Unset: your Composio project's newest.",
    )
    composio_toolkits: CommaList = Field(
        [], description="More Composio toolkits to offer, each as NAME or NAME=AUTH_CONFIG_ID."
    )
    fake_client_factory: str | None = Field(
        None,
        pattern=r"^[\w.]+:[\w.]+$",
        validation_alias="MCP_FAKE_CLIENT_FACTORY",
        description="For tests: a MODULE:FUNCTION whose clients take Composio's place.",
    )
