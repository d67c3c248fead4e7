"""Reads a server's replies leniently, so that one odd tool, block or field spoils no other.

The SDK validates a whole message, and rejects all of it for one mistake. So the parts that
runwright reads are moved into `_meta` first, and are read from there.
"""

import contextlib
from typing import Any

import pydantic_core
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCResponse, ListToolsResult, Result

from runwright.gate.results import Reply
from runwright.json_values import JsonObject, as_list, as_object
from runwright.tools.source import Tool, reason_in

TOO_LARGE = "it sent a message over RUNWRIGHT_TOOL_RESULT_LIMIT. Ask it for less"
UNREADABLE = "its answer is nested too deeply, or is not valid MCP"
RAW = "runwright/raw"
CALL_KEYS = ("content", "structuredContent", "isError", "task")
LIST_KEYS = ("resources", "resourceTemplates", "contents", "prompts", "messages")


def hide_from_validation(received: SessionMessage | Exception) -> None:
    """Moves a result's contents into `_meta`, where the SDK doesn't validate them.

    A client middleware could do this too, but would add a fifth to the cost of every call.
    """
    message = received.message if isinstance(received, SessionMessage) else None
    if not isinstance(message, JSONRPCResponse):
        return
    result = message.result
    if any(key in result for key in CALL_KEYS):
        result["_meta"] = {RAW: dict(result)}
        result.update(content=[], isError=False)
        result.pop("structuredContent", None)
    elif isinstance(result.get("tools"), list):
        named = (tool for tool in _objects(result["tools"]) if isinstance(tool.get("name"), str))
        result["tools"] = [
            {"name": tool["name"], "inputSchema": _input_schema(tool), "_meta": {RAW: tool}}
            for tool in named
        ]
    elif emptied := {key: list[Any]() for key in LIST_KEYS if key in result}:
        result.update(emptied, _meta={RAW: dict(result)})


def raw(result: Result) -> JsonObject:
    found: JsonObject = (result.meta or {}).get(RAW, {})
    return found


def tools_of(page: ListToolsResult) -> list[Tool]:
    tools = []
    for tool in page.tools:
        sent = (tool.meta or {})[RAW]
        texts = (sent.get(key) for key in ("description", "title"))
        tools.append(
            Tool(
                name=tool.name,
                description=next((text for text in texts if text and isinstance(text, str)), ""),
                input_schema=tool.input_schema,
                output_schema=as_object(sent.get("outputSchema")) or None,
                read_only=as_object(sent.get("annotations")).get("readOnlyHint") in (True, "true"),
                needs_task=as_object(sent.get("execution")).get("taskSupport") == "required",
            )
        )
    return tools


def reply_of(result: JsonObject) -> Reply:
    """Converts a tool's result to the form that code gets."""
    blocks = result.get("content") or []
    texts, content = [], []
    for block in blocks if isinstance(blocks, list) else [blocks]:
        if isinstance(block, str):
            texts.append(block)
        elif as_object(block).get("type") == "text" and isinstance(block.get("text"), str):
            texts.append(block["text"])
        elif isinstance(block, dict):
            content.append({key: value for key, value in block.items() if value is not None})
    text, data = "\n".join(texts) if texts else None, result.get("structuredContent")
    if result.get("isError") not in (None, False, "false"):
        embedded = (as_object(block.get("resource")).get("text") for block in content)
        others = (result.get(key) for key in ("error", "message"))
        return Reply(data, reason_in(text, data, *embedded, *others), content)
    if data is not None:
        return Reply(data, None, content)
    return Reply(_parsed(text), None, content, [*map(_parsed, texts)] if texts[1:] else [])


def reply_of_resource(result: JsonObject) -> Reply:
    """Converts a resource to a reply. Its text becomes `data`, and the rest `content`."""
    blocks = [
        {"type": "text", "text": part["text"]}
        if "text" in part
        else {"type": "resource", "resource": part}
        for part in _objects(result.get("contents"))
    ]
    return reply_of({"content": blocks})


def _input_schema(tool: JsonObject) -> JsonObject:
    """Repairs a tool's input schema, so that it always describes an object."""
    schema = as_object(tool.get("inputSchema")) | {"type": "object"}
    if "properties" in schema:
        fields = as_object(schema["properties"])
        schema["properties"] = {name: as_object(field) for name, field in fields.items()}
    if "required" in schema:
        schema["required"] = [name for name in as_list(schema["required"]) if isinstance(name, str)]
    if not isinstance(schema.get("$schema", ""), str):
        del schema["$schema"]
    return schema


def _parsed(text: str | None) -> object:
    if text and text.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            return pydantic_core.from_json(text, allow_inf_nan=False)
    return text


def _objects(value: object) -> list[JsonObject]:
    return [item for item in as_list(value) if isinstance(item, dict)]
