"""Slack and Gmail, as plain functions. Each also takes `user_id=`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from mcp_agent.mcp_agent import MCPAgent
from runwright.gate.results import ToolResult as ToolInvocationResult
from runwright.tools.composio.wrapper import Wrapper
from runwright.tools.providers import gmail, slack

__all__ = [
    "ToolInvocationResult",
    "gmail_search",
    "gmail_send_email",
    "slack_post_message",
    "slack_search_messages",
]


def _action(provider: str, wrapper: Wrapper) -> Callable[..., ToolInvocationResult]:
    signature = inspect.signature(wrapper.build)

    @functools.wraps(wrapper.build, assigned=("__name__", "__qualname__", "__doc__"))
    def action(*args: Any, user_id: str | None = None, **kwargs: Any) -> ToolInvocationResult:
        arguments = signature.bind(*args, **kwargs).arguments
        return MCPAgent(user_id).call_tool(provider, wrapper.build.__name__, dict(arguments))

    user = inspect.signature(action, follow_wrapped=False).parameters["user_id"]
    vars(action)["__signature__"] = inspect.Signature(
        [*signature.parameters.values(), user], return_annotation=ToolInvocationResult
    )
    return action


gmail_search = _action("gmail", gmail.gmail_search)
gmail_send_email = _action("gmail", gmail.gmail_send_email)
slack_post_message = _action("slack", slack.slack_post_message)
slack_search_messages = _action("slack", slack.slack_search_messages)
