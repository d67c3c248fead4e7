"""Serves toolsets through the SDK's low-level server, in both protocol generations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import mcp_types as types
from mcp import MCPError, UriTemplate
from mcp.server import Server, ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from runwright import __version__
from runwright.errors import InvalidInput, NotFound
from runwright.server.arguments import parse_arguments
from runwright.server.calls import attend, run_tool
from runwright.server.results import WireResult, explain, json_text, refusal, sendable
from runwright.server.schemas import input_schema, output_schema
from runwright.server.toolset import Call, Tool, Toolset

Context = ServerRequestContext[Any, Any]
LEGACY_RESOURCE_NOT_FOUND = -32002


class Protocol:
    """`identify` is the transport's answer to who sent a request."""

    def __init__(self, toolsets: Sequence[Toolset], identify: Callable[[Context], Call]) -> None:
        self._identify = identify
        self._tools = {tool.name: tool for each in toolsets for tool in each.tools}
        self._prompts = {prompt.name: prompt for each in toolsets for prompt in each.prompts}
        self._listings = [listing for each in toolsets for listing in each.listings]
        self._resources = [
            (UriTemplate.parse(resource.uri), resource)
            for each in toolsets
            for resource in each.resources
        ]
        self.server: Server[Any] = Server(
            "runwright",
            version=__version__,
            instructions="\n".join(filter(None, (each.instructions for each in toolsets))) or None,
            # No argument is mirrored in a header. Without this, each HTTP call lists all tools.
            get_tool_input_schema=lambda _name: None,
            on_list_tools=self._list_tools,
            on_list_resources=self._list_resources,
            on_list_resource_templates=self._list_templates,
            on_read_resource=self._read_resource,
            on_list_prompts=self._list_prompts,
            on_get_prompt=self._get_prompt,
        )
        self.server.add_request_handler("tools/call", types.CallToolRequestParams, self._call_tool)
        self.server.middleware.clear()  # The SDK's tracing, which nothing here exports.

    @cached_property
    def _tool_list(self) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_describe(tool) for tool in self._tools.values()])

    async def _list_tools(self, _context: Context, _params: object) -> types.ListToolsResult:
        return self._tool_list

    async def _call_tool(self, context: Context, params: types.CallToolRequestParams) -> WireResult:
        call = self._identify(context)
        try:
            tool = self._tools.get(params.name)
            if tool is None:
                raise NotFound(f"Unknown tool. This server has: {', '.join(self._tools)}.")
            arguments = parse_arguments(tool.arguments_type, params.arguments)
        except InvalidInput as error:
            return _complete(refusal(str(error)))

        async def send(seconds: float, message: str) -> None:
            await context.session.report_progress(seconds, message=message)

        wants_progress = (context.meta or {}).get("progress_token") is not None
        work = run_tool(tool, call, arguments)
        return _complete(await attend(work, call, send if wants_progress else None))

    async def _list_resources(self, context: Context, _params: object) -> types.ListResourcesResult:
        resources = [
            types.Resource(
                uri=each.uri, name=each.name, description=each.description, mime_type=each.mime_type
            )
            for template, each in self._resources
            if not template.variables
        ]
        with protocol_errors():
            for listing in self._listings:
                resources += [
                    types.Resource(uri=each.uri, name=sendable(each.name), mime_type=each.mime_type)
                    for each in await listing(self._identify(context))
                ]
        return types.ListResourcesResult(resources=resources)

    async def _list_templates(
        self, _context: Context, _params: object
    ) -> types.ListResourceTemplatesResult:
        templates = [
            types.ResourceTemplate(
                uri_template=each.uri,
                name=each.name,
                description=each.description,
                mime_type=each.mime_type,
            )
            for template, each in self._resources
            if template.variables
        ]
        return types.ListResourceTemplatesResult(resource_templates=templates)

    async def _read_resource(
        self, context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        is_modern = context.protocol_version in MODERN_PROTOCOL_VERSIONS
        with protocol_errors(types.INVALID_PARAMS if is_modern else LEGACY_RESOURCE_NOT_FOUND):
            for template, resource in self._resources:
                if (values := template.match(params.uri)) is not None:
                    variables = [values[name] for name in template.variable_names]
                    found = await resource.function(self._identify(context), *variables)
                    text = sendable(found) if isinstance(found, str) else json_text(found)
                    contents = types.TextResourceContents(
                        uri=params.uri, mime_type=resource.mime_type, text=text
                    )
                    return types.ReadResourceResult(contents=[contents])
            known = ", ".join(resource.uri for _, resource in self._resources) or "none"
            raise NotFound(f"Unknown resource. This server has: {known}.")

    async def _list_prompts(self, _context: Context, _params: object) -> types.ListPromptsResult:
        prompts = [
            types.Prompt(
                name=prompt.name,
                description=prompt.description,
                arguments=[
                    types.PromptArgument(
                        name=field.alias or name,
                        description=field.description,
                        required=field.is_required(),
                    )
                    for name, field in prompt.arguments_type.model_fields.items()
                ],
            )
            for prompt in self._prompts.values()
        ]
        return types.ListPromptsResult(prompts=prompts)

    async def _get_prompt(
        self, context: Context, params: types.GetPromptRequestParams
    ) -> types.GetPromptResult:
        with protocol_errors():
            prompt = self._prompts.get(params.name)
            if prompt is None:
                known = ", ".join(self._prompts) or "none"
                raise NotFound(f"Unknown prompt. This server has: {known}.")
            arguments = parse_arguments(prompt.arguments_type, params.arguments)
            text = await prompt.run(self._identify(context), arguments)
        message = types.PromptMessage(role="user", content=types.TextContent(text=sendable(text)))
        return types.GetPromptResult(description=prompt.description, messages=[message])


@contextmanager
def protocol_errors(not_found: int = types.INVALID_PARAMS) -> Iterator[None]:
    """Outside tool calls, an error is a JSON-RPC error."""
    try:
        yield
    except InvalidInput as error:
        code = not_found if isinstance(error, NotFound) else types.INVALID_PARAMS
        raise MCPError(code=code, message=explain(error)) from None
    except Exception as error:
        raise MCPError(code=types.INTERNAL_ERROR, message=explain(error)) from None


def _complete(result: WireResult) -> WireResult:
    return {**result, "resultType": "complete"}


def _describe(tool: Tool) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=input_schema(tool.arguments_type),
        output_schema=output_schema(tool.result_type),
        annotations=types.ToolAnnotations(
            read_only_hint=tool.read_only,
            destructive_hint=tool.destructive,
            idempotent_hint=tool.idempotent,
            open_world_hint=tool.open_world,
        ),
    )
