"""The generated modules, run here against a recording `sandbox_py`."""

import asyncio
import inspect
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runwright.names import python_name
from runwright.tools.server import ToolList
from runwright.tools.source import Tool


def load(*tools, server="mail"):
    async def call_tool(*request):
        return request

    module = ModuleType("sandbox_py.servers.mail")
    with patch.dict(sys.modules, sandbox_py=SimpleNamespace(call_tool=call_tool)):
        exec(ToolList(server, "mail", tools).module_source, vars(module))
    return module


SEND = Tool(
    "send-email",
    "Sends it.",
    {
        "properties": {
            "Api-Version": {"type": "integer", "default": 2, "description": "Which API."},
            "from": {"type": ["string", "null"]},
            "to": {"type": "array", "items": {"type": "object", "properties": {"a": {}}}},
        },
        "required": ["from"],
    },
)


@pytest.mark.parametrize(
    ("name", "identifier"),
    [("send-email", "send_email"), ("from", "from_"), ("2fa", "_2fa"), ("größe.x", "größe_x")],
)
def test_names(name, identifier):
    assert python_name(name) == identifier


def test_a_function_has_a_real_signature_and_sends_exact_names():
    send = load(SEND).send_email

    assert list(inspect.signature(send).parameters) == ["from_", "Api_Version", "to"]
    assert inspect.signature(send).parameters["Api_Version"].default == 2
    assert send.__annotations__["to"] == "list[{'a?': Any}]"
    assert send.__doc__.startswith("Sends it.") and "Api_Version: Which API." in send.__doc__
    assert asyncio.run(send(None)) == ("mail", "send-email", {"from": None})
    assert asyncio.run(send(**{"from": "a"}, Api_Version=3))[2] == {"from": "a", "Api-Version": 3}
    with pytest.raises(TypeError, match=r"'too'\. Signature: mail\.send_email\(from_: str \| None"):
        asyncio.run(send("a", too=[]))


def test_colliding_names_stay_apart():
    names = ["a-b", "a_b", "a.b", "a b", "TypeError", "_tool", "__getattr__", "list"]
    module = load(*(Tool(name, "", {}) for name in names))
    assert [asyncio.run(getattr(module, each)())[1] for each in module.__all__] == names
    assert asyncio.run(module.a_b(x=1)) == ("mail", "a_b", {"x": 1})


def test_references_can_not_blow_a_signature_up():
    fields = {f"f{n}": {"$ref": "#"} for n in range(20)}
    tool = Tool("t", "", {"type": "object", "properties": fields})
    assert len(ToolList("s", "s", [tool]).module_source) < 200_000


texts = st.text() | st.sampled_from(
    [
        '"""\nraise SystemExit\n"""',
        "x=1/0):#",
        "\\",
        "\ud800",
        "__debug__",
        "None",
        "ﬁ",
        "fi",
        "more",
    ]
)
keywords = st.sampled_from(
    ["type", "enum", "const", "default", "items", "anyOf", "$ref", "properties", "required"]
)
schemas = st.recursive(
    st.none() | st.floats() | texts | st.sampled_from(["object", "array", "string", "#"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keywords, inner, max_size=4),
    max_leaves=8,
)


@given(
    texts,
    texts,
    texts,
    st.dictionaries(texts, schemas, max_size=4),
    st.dictionaries(keywords, schemas, max_size=3),
)
def test_no_text_of_a_server_becomes_code(server, name, description, properties, output):
    schema = {"properties": properties, "additionalProperties": True}
    module = load(Tool(name, description, schema, output), server=server)
    [function] = module.__all__
    values = list(range(len(properties)))
    sent = asyncio.run(getattr(module, function)(*values))
    assert sent == (server, name, dict(zip(properties, values, strict=True)))
