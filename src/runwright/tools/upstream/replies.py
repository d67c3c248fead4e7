"""An MCP tool's result, in the form that code gets."""

import contextlib

import pydantic_core
from mcp_types import CallToolResult, TextContent

from runwright.tools.source import Reply

TOO_LARGE = "it sent a message over RUNWRIGHT_TOOL_RESULT_LIMIT. Ask it for less"


def reply_of(result: CallToolResult) -> Reply:
    texts = [block.text for block in result.content if isinstance(block, TextContent)]
    text = "\n".join(texts) if texts else None
    content = [
        block.model_dump(mode="json", by_alias=True, exclude_none=True)
        for block in result.content
        if not isinstance(block, TextContent)
    ]
    if result.is_error:
        return Reply(result.structured_content, text or "The tool failed, with no reason.", content)
    data = result.structured_content
    return Reply(_parsed(text) if data is None else data, None, content)


def _parsed(text: str | None) -> object:
    if text and text.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            return pydantic_core.from_json(text, allow_inf_nan=False)
    return text
