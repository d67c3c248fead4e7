"""The prompt that goes to a model, the reply that comes back, and a call's errors."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from runwright.errors import RunwrightError
from runwright.json_values import JsonObject
from runwright.settings.models import Effort

Message = JsonObject
"""A chat message in OpenAI's format."""

Notify = Callable[[str, str], Awaitable[None]]
"""Takes the type and the message of an event, such as a retry."""

OnText = Callable[[str], Awaitable[None]]
"""Takes the text of an answer so far. After a retry the text starts again."""

BYTES_PER_TOKEN = 3  # Prose has about four; code and other scripts have fewer.
TEMPLATE_TOKENS_PER_MESSAGE = 16
TEMPLATE_TOKENS = 64
TOOL_TEMPLATE_TOKENS = 768  # Providers add instructions of their own when tools are offered.


class BudgetExceeded(RunwrightError):
    """A call was not sent, since its worst case would pass a ceiling."""


class ModelFailed(RunwrightError):
    """No model gave an answer."""


class ToolsRefused(ModelFailed):
    """The server doesn't let this model call tools. It may still answer a prompt without them."""


class ContextExceeded(ModelFailed):
    """The prompt is too long for the model."""


async def ignore_event(_type: str, _message: str) -> None:
    pass


def utf8_size(text: str) -> int:
    return len(text.encode(errors="surrogatepass"))


@dataclass(frozen=True)
class Prompt:
    messages: Sequence[Message]
    tools: Sequence[JsonObject] = ()
    """In OpenAI's format: `{"type": "function", "function": {...}}`."""
    tool_choice: str | None = None
    max_tokens: int | None = None
    """A limit for all output, reasoning included. Unset, reasoning gets room of its own."""
    temperature: float | None = None
    stop: Sequence[str] = ()
    """Stop sequences. Like `temperature`, they are left out if the model doesn't take them."""
    reasoning_effort: Effort | None = None
    cache: bool = False
    """Whether to ask for caching, because the next prompt will start with this one."""

    @property
    def size(self) -> int:
        """The bytes of the messages and tools, as JSON."""
        return utf8_size(json.dumps([self.messages, self.tools], ensure_ascii=False))

    @property
    def most_tokens(self) -> int:
        """An upper bound on the prompt's tokens: with any tokenizer, a token is a byte or more."""
        template = TEMPLATE_TOKENS + TEMPLATE_TOKENS_PER_MESSAGE * len(self.messages)
        return self.size + template + (TOOL_TEMPLATE_TOKENS if self.tools else 0)


class ToolCall(BaseModel):
    id: str
    name: str
    arguments: str
    """The arguments as the model wrote them, which may not be valid JSON."""
    opaque: JsonObject = {}
    """Members that must go back with the call, such as Gemini's signature."""


class ModelReply(BaseModel):
    """A model's answer, which has text, tool calls or both."""

    model: str
    text: str
    tool_calls: list[ToolCall] = []
    cut_off: bool = False
    """The model was stopped before it had finished."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost_usd: float = 0
    unpriced: bool = False
    """The model has no known price, and was taken to be free."""
    dropped: str = ""
    """Why the models that were asked before this one gave no answer."""
    opaque: JsonObject = {}
    """The model's reasoning, in the members that it came in and must go back in."""

    @property
    def message(self) -> Message:
        """The reply as the next message of the conversation. It can be stored as JSON.

        `model` names its author: no other model is sent the opaque members.
        """
        message = {"role": "assistant", "content": self.text or None, "model": self.model}
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
                **call.opaque,
            }
            for call in self.tool_calls
        ]
        return message | self.opaque | ({"tool_calls": calls} if calls else {})
