"""Handles `resources/*` and `prompts/*`."""

from collections.abc import Sequence
from typing import Any

import mcp_types as types
from mcp import UriTemplate
from mcp.server import Server

from runwright.errors import NotFound
from runwright.server.handlers.context import Context, Identify, is_modern, protocol_errors
from runwright.server.results import json_text
from runwright.server.schemas import parse_arguments
from runwright.server.toolset import DeclaredFunction, Toolset
from runwright.unicode import without_surrogates

LEGACY_NOT_FOUND = -32002


def serve_resources(server: Server[Any], toolsets: Sequence[Toolset], identify: Identify) -> None:
    declared = [
        (UriTemplate.parse(resource.uri), resource)
        for toolset in toolsets
        for resource in toolset.resources
    ]

    async def list_resources(context: Context, _params: object) -> types.ListResourcesResult:
        resources = [
            types.Resource(
                uri=each.uri, name=each.name, description=each.description, mime_type=each.mime_type
            )
            for template, each in declared
            if not template.variables
        ]
        with protocol_errors():
            for listing in (listing for toolset in toolsets for listing in toolset.listings):
                resources += [
                    types.Resource(
                        uri=each.uri, name=without_surrogates(each.name), mime_type=each.mime_type
                    )
                    for each in await listing(identify(context))
                ]
        return types.ListResourcesResult(resources=resources)

    async def list_templates(*_request: object) -> types.ListResourceTemplatesResult:
        templates = [
            types.ResourceTemplate(
                uri_template=each.uri,
                name=each.name,
                description=each.description,
                mime_type=each.mime_type,
            )
            for template, each in declared
            if template.variables
        ]
        return types.ListResourceTemplatesResult(resource_templates=templates)

    async def read(
        context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        with protocol_errors(types.INVALID_PARAMS if is_modern(context) else LEGACY_NOT_FOUND):
            for template, resource in declared:
                if (values := template.match(params.uri)) is not None:
                    variables = [values[name] for name in template.variable_names]
                    found = await resource.function(identify(context), *variables)
                    text = without_surrogates(found) if isinstance(found, str) else json_text(found)
                    contents = types.TextResourceContents(
                        uri=params.uri, mime_type=resource.mime_type, text=text
                    )
                    return types.ReadResourceResult(contents=[contents])
            known = ", ".join(resource.uri for _, resource in declared) or "none"
            raise NotFound(f"Unknown resource. This server has: {known}.")

    paginated = types.PaginatedRequestParams
    server.add_request_handler("resources/list", paginated, list_resources)
    server.add_request_handler("resources/templates/list", paginated, list_templates)
    server.add_request_handler("resources/read", types.ReadResourceRequestParams, read)


def serve_prompts(server: Server[Any], toolsets: Sequence[Toolset], identify: Identify) -> None:
    prompts = {prompt.name: prompt for toolset in toolsets for prompt in toolset.prompts}

    async def list_prompts(*_request: object) -> types.ListPromptsResult:
        return types.ListPromptsResult(prompts=[_describe(each) for each in prompts.values()])

    async def get(context: Context, params: types.GetPromptRequestParams) -> types.GetPromptResult:
        with protocol_errors():
            prompt = prompts.get(params.name)
            if prompt is None:
                raise NotFound(f"Unknown prompt. This server has: {', '.join(prompts) or 'none'}.")
            arguments = parse_arguments(prompt.arguments_type, params.arguments)
            text = await prompt.run(identify(context), arguments)
        message = types.PromptMessage(
            role="user", content=types.TextContent(text=without_surrogates(text))
        )
        return types.GetPromptResult(description=prompt.description, messages=[message])

    server.add_request_handler("prompts/list", types.PaginatedRequestParams, list_prompts)
    server.add_request_handler("prompts/get", types.GetPromptRequestParams, get)


def _describe(prompt: DeclaredFunction) -> types.Prompt:
    arguments = [
        types.PromptArgument(
            name=field.alias or name, description=field.description, required=field.is_required()
        )
        for name, field in prompt.arguments_type.model_fields.items()
    ]
    return types.Prompt(name=prompt.name, description=prompt.description, arguments=arguments)
