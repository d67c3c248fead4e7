"""`prompts/*`."""

from collections.abc import Sequence
from typing import Any

import mcp_types as types
from mcp.server import Server

from runwright.errors import NotFound
from runwright.server.arguments import parse_arguments
from runwright.server.handlers.context import Context, Identify, protocol_errors
from runwright.server.toolset import Declared, Toolset
from runwright.unicode import without_surrogates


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


def _describe(prompt: Declared) -> types.Prompt:
    arguments = [
        types.PromptArgument(
            name=field.alias or name, description=field.description, required=field.is_required()
        )
        for name, field in prompt.arguments_type.model_fields.items()
    ]
    return types.Prompt(name=prompt.name, description=prompt.description, arguments=arguments)
