"""Offers a server's resources, prompts and instructions as extra tools.

Code then reaches them as it does any tool, under the same policy and journal.
"""

from mcp import Client
from mcp_types import Result

from runwright.gate.results import Reply
from runwright.json_values import JsonObject
from runwright.tools.source import INSTRUCTIONS, Tool, server_description
from runwright.tools.upstream.replies import raw, reply_of_resource

_TEXT = {"type": "string"}


def _extra(name: str, description: str, fields: JsonObject, *required: str) -> Tool:
    schema = {"type": "object", "properties": fields, "required": [*required]}
    return Tool(name, description, schema, read_only=True, is_extra=True)


RESOURCES = (
    _extra("resources_list", "List this server's resources.", {"cursor": _TEXT}),
    _extra("resources_templates", "List this server's resource URI templates.", {"cursor": _TEXT}),
    _extra("resources_read", "Read a resource, or follow a resource_link.", {"uri": _TEXT}, "uri"),
)
PROMPTS = (
    _extra("prompts_list", "List this server's prompts.", {"cursor": _TEXT}),
    _extra(
        "prompts_get",
        "Get the messages of a prompt.",
        {"name": _TEXT, "arguments": {"type": "object", "additionalProperties": _TEXT}},
        "name",
    ),
)


def extras_of(client: Client) -> list[Tool]:
    capabilities = client.server_capabilities
    info = client.server_info
    about = ". ".join(filter(None, (info.title, info.description))) if info else ""
    return [
        *(RESOURCES if capabilities.resources else ()),
        *(PROMPTS if capabilities.prompts else ()),
        *([_extra(INSTRUCTIONS, client.instructions, {})] if client.instructions else ()),
        *([server_description(about)] if about else ()),
    ]


async def call_extra(client: Client, name: str, arguments: JsonObject) -> Reply:
    page: Result
    match name:
        case "resources_read":
            return reply_of_resource(raw(await client.read_resource(arguments["uri"])))
        case "resources_list":
            page = await client.list_resources(cursor=arguments.get("cursor"))
        case "resources_templates":
            page = await client.list_resource_templates(cursor=arguments.get("cursor"))
        case "prompts_list":
            page = await client.list_prompts(cursor=arguments.get("cursor"))
        case "prompts_get":
            page = await client.get_prompt(arguments["name"], arguments.get("arguments"))
        case _:
            return Reply(client.instructions)
    protocols_own = ("_meta", "resultType", "ttlMs", "cacheScope")
    return Reply({key: value for key, value in raw(page).items() if key not in protocols_own})
