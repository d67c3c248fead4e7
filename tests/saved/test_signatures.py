"""A saved tool accepts what its signature says, and `main` gets the values that pydantic gives."""

import os

import httpx2
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from jsonschema import Draft7Validator, Draft202012Validator

from runwright import InvalidInput
from runwright.notebooks.model import NewCell
from runwright.saved.records import Definition
from runwright.saved.versions import changes
from tests.saved import signatures
from tests.saved.signatures import CONSTRAINED, HASHABLE, RECORDS, STANDARD, WITH_PYDANTIC
from tests.saved.support import YEARLY, call, data, save
from tests.support.server import PATIENCE_SECONDS, serve_http

pytestmark = pytest.mark.anyio

REFUND = {"kind": "refund", "cents": 500}
# Values that fit more than one type of their union.
AMBIGUOUS = [
    ("Union[Charge, Refund]", [REFUND, REFUND | {"day": "Monday"}]),
    ("Union[Amount, Dated, Dict[str, int]]", [{}, {"cents": 1}, {"other": 1}]),
    ("Union[datetime, date, str]", ["2026-11-02", "2026-11-02T09:00:00Z", "soon"]),
    ("Union[Level, float, int, bool]", [1, 0.5, True]),
    ("Union[Tuple[int, int], List[float], List[int]]", [[1, 2], [0.5]]),
]


def generated(leaves, count):
    found = []

    @settings(max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(signatures.cases(leaves))
    def gather(case):
        found.append(case)

    gather()
    return found


def echo(prelude, hints):
    """A tool with one parameter for each type. In a list, a value is never mended on its way."""
    parameters = ", ".join(f"p{at}: list[{hint}] = ()" for at, hint in enumerate(hints))
    body = "return [shown(each) for given in list(locals().values()) for each in given]"
    return f"{prelude}\ndef main({parameters}):\n    {body}"


@pytest.mark.parametrize("python", ["own", "other"])
async def test_generated_types_are_read_as_pydantic_reads_them(make_app, python):
    if python == "own":
        app, prelude = make_app(), STANDARD + WITH_PYDANTIC
        cases = generated(HASHABLE | RECORDS | CONSTRAINED, 15)
    elif other := os.environ.get("TEST_OTHER_PYTHON"):
        app, prelude, cases = make_app(python=other), STANDARD, generated(HASHABLE | RECORDS, 10)
    else:
        pytest.skip("set TEST_OTHER_PYTHON to a Python of another version")
    cases += AMBIGUOUS
    await save(app, "echo", echo(prelude, [hint for hint, _ in cases]))
    for at, (hint, values) in enumerate(cases):
        for value in values:
            result = await call(app, "echo", **{f"p{at}": [value]})
            assert result["successful"] or result["error_code"] == "invalid_input", result
            signatures.check(hint, value, result["data"][0] if result["successful"] else None)


async def test_constraints_defaults_and_names_for_type_checking_hold(app):
    code = """
        from __future__ import annotations
        from typing import TYPE_CHECKING, Annotated, Union
        from pydantic import BaseModel, Field

        if TYPE_CHECKING:
            from collections.abc import Sequence
            from datetime import timedelta
            from nowhere import Stub

        Tree = Union[int, list["Tree"]]

        class Line(BaseModel):
            code: str = Field("a", pattern="^a")

        def main(
            note: Annotated[str | None, Field(max_length=3)] = None,
            user: Annotated[str, Field(alias="from", pattern="^(?!root)")] = "me",
            copies: int = Field(2, ge=1),
            pause: timedelta | None = None,
            lines: Annotated[Sequence[Line], "What to order"] = (),
            tree: Tree = 0,
            **weights: float,
        ) -> Sequence[object]:
            return [note, user, copies, pause and pause.seconds, lines, tree, repr(weights)]
        """
    assert (await save(app, "order", code)).signature.endswith("-> {'data': list[Any]}")
    schema = (await app.saved.get("ada", "order")).input_schema
    assert schema["properties"]["lines"]["description"] == "What to order"
    assert await data(app, "order") == [None, "me", 2, None, [], 0, "{}"]
    given = {"from": "bo", "pause": "PT1M", "lines": [{}], "tree": [[[[1]]]], "net": 1}
    expected = [None, "bo", 2, 60, [{"code": "a"}], [[[[1]]]], "{'net': 1.0}"]
    assert await data(app, "order", **given) == expected
    for wrong, cause in [
        ({"note": "too long"}, "note"),
        ({"from": "root"}, "from"),
        ({"copies": 0}, "copies"),
        ({"lines": [{"code": "b"}]}, "lines.0.code"),
        ({"lines": [{"cdoe": "a"}]}, "cdoe"),
        ({"tree": [[[[["leaf"]]]]]}, "leaf"),
    ]:
        refused = await call(app, "order", **wrong)
        assert refused["error_code"] == "invalid_input" and cause in refused["error"]


async def test_results_come_back_as_pydantic_writes_them(app):
    code = """
        import ipaddress
        from datetime import timedelta
        from decimal import Decimal
        from pydantic import BaseModel, Field, field_serializer

        class Bill(BaseModel):
            total: Decimal = Field(Decimal("1.10"), alias="Total")
            term: timedelta = timedelta(days=30)
            card: str = "4242 4242"

            @field_serializer("card", when_used="json")
            def masked(self, card) -> str:
                return card[-4:]

        def main() -> tuple[Bill, object, ipaddress.IPv4Network]:
            return Bill(), "é".encode(), ipaddress.ip_network("10.0.0.0/30")
        """
    await save(app, "bill", code)
    result = await data(app, "bill")
    assert result == [{"total": "1.10", "term": "P30D", "card": "4242"}, "é", "10.0.0.0/30"]
    Draft202012Validator((await app.saved.get("ada", "bill")).output_schema).validate(result)


async def test_what_cannot_be_honoured_is_refused_with_the_fix(app):
    prelude = "from typing import *\nfrom pydantic import Field\nclass Limit: pass\n"
    for code, fix in [
        ("def main(n: Annotated[int, Limit()]): pass", "Limit would have no effect. Remove"),
        ("def main(n: list[Annotated[int, Field(max_length=1)]]): pass", "can't apply to int"),
        ("def main(n: Annotated[list[str], Field(pattern='a')]): pass", "can't apply to list"),
        ("def main(n: Limit): pass", "parameter n can't be read from JSON.*convert it in main"),
        ("def main(n: dict[tuple[int, int], str]): pass", "Use str keys"),
        ("if TYPE_CHECKING:\n from nowhere import A\ndef main(n: 'A'): pass", "'A'.*import"),
        ("async def main():\n yield 1", "can't yield"),
    ]:
        with pytest.raises(InvalidInput, match=fix):
            await save(app, "bad", prelude + code)


async def test_a_tool_with_a_schema_from_0_2_0_gets_the_right_values(app):
    """That release left patterns out of a schema, and let a model drop unknown fields."""
    code = f"""{STANDARD}{WITH_PYDANTIC}
def main(entry: Union[Charge, Refund, Card], to: Annotated[str, Field(pattern="@", alias="To")]):
    return type(entry).__name__
"""
    schema = {"type": "object", "properties": {"entry": {}, "to": {"type": "string"}}}
    stored = Definition(code=code, description="", input_schema=schema)
    await app.db.write(changes.publish, app.settings, "ada", "old", stored, changes.Terms())
    assert await data(app, "old", entry=REFUND, to="a@b") == "Refund"
    assert "pattern" in (await call(app, "old", entry=REFUND, to="a"))["error"]
    card = {"kind": "card", "cents": 1, "cnets": 2}
    assert "cnets" in (await call(app, "old", entry=card, to="a@b"))["error"]


def assert_hosts_accept(schema):
    """The rules of VS Code's validator, and those of Anthropic's, OpenAI's and Gemini's APIs."""
    Draft7Validator.check_schema(schema)
    Draft202012Validator.check_schema(schema)
    assert schema["type"] == "object" and not {"anyOf", "oneOf", "allOf"} & set(schema)
    assert all(name.isascii() and len(name) <= 64 for name in schema["properties"])
    nodes = [schema]
    for node in nodes:
        assert not {"$ref", "$defs", "$schema", "prefixItems", "discriminator"} & set(node)
        assert isinstance(node.get("type", ""), str) and "(?!" not in node.get("pattern", "")
        assert node.get("type") != "array" or isinstance(node["items"], dict)
        assert set(node.get("required", ())) <= set(node.get("properties", ()))
        parts = [*node.get("properties", {}).values(), *node.get("anyOf", ())]
        parts += [node.get("items"), node.get("additionalProperties")]
        nodes += [part for part in parts if isinstance(part, dict)]


async def test_hosts_accept_each_listed_schema_and_no_argument_is_dropped(app, home):
    cases = generated(HASHABLE | RECORDS | CONSTRAINED, 40)
    await save(app, "echo", echo(STANDARD + WITH_PYDANTIC, [hint for hint, _ in cases]))
    code = """
        from decimal import Decimal
        from pydantic import BaseModel

        class Part(BaseModel):
            parts: list["Part"] = []

        def main(año: int, price: Decimal = 0, limit: int | None = 10, part: Part | None = None,
                 at: tuple[str, int] = ("a", 1)):
            return [año, price, limit]
        """
    await save(app, "odd", code)
    cells = [
        NewCell(type="code", filename="parameters.py", content="rows = [1]"),
        NewCell(type="code", filename="main.py", content="rows"),
    ]
    notebook = await app.notebooks.create("ada", "Rows", "python", cells=cells)
    await save(app, "rows", await app.saved.notebook_as_file("ada", notebook.id))
    with pytest.raises(InvalidInput, match="rwos"):
        await app.schedules.create("ada", "rows", YEARLY, {"rwos": []})

    with serve_http(home, list_saved_tools=True) as server:
        async with server.connect("ada") as ada:
            listed = {t.name: t.input_schema for t in (await ada.client.list_tools()).tools}
            for schema in listed.values():
                assert_hosts_accept(schema)
            assert "año" in listed["saved_odd"]["description"]
            assert "string, integer" in listed["saved_odd"]["properties"]["at"]["description"]
            assert (await ada.call("saved_odd", año=1, limit=None))["data"] == [1, 0, None]
            assert "limt" in await ada.refused("saved_odd", año=1, limt=None)
            assert "rwos" in await ada.refused("saved_rows", rwos=[])

        stored = Draft202012Validator((await app.saved.get("ada", "echo")).input_schema)
        for at, (_, values) in enumerate(cases):
            for arguments in filter(stored.is_valid, ({f"p{at}": [each]} for each in values)):
                Draft202012Validator(listed["saved_echo"]).validate(arguments)

        headers = {"Authorization": f"Bearer {await server.token('ada')}"}
        async with httpx2.AsyncClient(
            base_url=server.url, headers=headers, timeout=PATIENCE_SECONDS
        ) as http:
            form = {"argument.año": "1", "argument.price": "12345678901234567.10"}
            for route, more in [("run", {}), ("schedules", {"cron": YEARLY})]:
                for name in ("argument.limt", "limit"):
                    reply = await http.post(f"/saved/odd/{route}", data=form | more | {name: "1"})
                    assert reply.status_code == 400 and name.split(".")[-1] in reply.text
            reply = await http.post(f"/notebooks/{notebook.id}/run", json={"parameters": {}})
            assert reply.status_code == 400 and "parameters is no field" in reply.text
            await http.post("/saved/odd/schedules", data=form | {"cron": YEARLY})
    (schedule,) = await app.schedules.all("ada")
    assert schedule.arguments == {"año": 1, "price": "12345678901234567.10"}


BLOCK = "# /// script\n# [tool.runwright]\n# timeout = 7\n# ///\n"
OTHER = "# /// other\n# size = 1\n# ///\n"
MAIN = "def main(): return 1\n"


async def test_the_script_block_is_found_by_the_rules_of_pep_723(app):
    for code, timeout in [
        (f"{BLOCK}\n{OTHER}{MAIN}", 7),
        (f"{OTHER}\n{BLOCK}# A remark.\n{MAIN}", 7),
        (f"{BLOCK}#---\n# ///\n{MAIN}", 7),
        (f"{OTHER}{MAIN}", None),
        (f'TEMPLATE = """\n{BLOCK}"""\n{MAIN}', None),
        (f'{BLOCK}TEMPLATE = f"""\n{BLOCK}{{1}}"""\n{MAIN}', 7),
    ]:
        await save(app, "tool", code, description="First\n///\nLast")
        tool = await app.saved.get("ada", "tool")
        assert tool.timeout == timeout and tool.code.endswith(code.split(BLOCK, 1)[-1])
        await save(app, "copy", tool.code)
        assert (await app.saved.get("ada", "copy")).description == "First\n///\nLast"
    for code, cause in [
        (f"{BLOCK}\n{BLOCK}", "Line 6 opens a second script block"),
        (BLOCK + OTHER, "Line 5 opens a block inside.*empty line"),
        ("# /// script\n# dependancies = []\n# ///\n", "unknown key 'dependancies'"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            await save(app, "bad", code + MAIN)
