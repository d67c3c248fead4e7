"""A form's values arrive as they were typed, or are refused with their field's name."""

import pytest
from playwright.async_api import expect

from runwright.errors import InvalidInput
from runwright.gate.approvals.forms import parse_arguments
from runwright.web.views.tool_form import arguments_from, controls_of
from tests.saved.support import save
from tests.web.support import assert_usable, in_both_browsers
from tests.web.test_approvals_page import site  # noqa: F401

pytestmark = pytest.mark.anyio

TYPED = """
from decimal import Decimal

def main(note: str, price: Decimal, code: str | int, size: str | int, rate: float = 1.0):
    return f"got {note!r} {size!r} {price!r} {code!r} {rate!r}"
"""
TEXT, WHOLE, FLOAT = ({"type": name} for name in ("string", "integer", "number"))
NULL, DECIMAL = {"type": "null"}, {"type": ["string", "number"], "format": "decimal"}
DEFINED = {"Size": {"enum": [1, "1", ""]}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}]}}


def either(*options):
    return {"anyOf": [*options]}


def schema_of(field):
    return {"properties": {"x": field}, "$defs": DEFINED, "additionalProperties": False}


@pytest.fixture
async def app(make_app):
    return make_app(user="ada", port=0)


@in_both_browsers
async def test_a_tool_gets_the_values_as_typed(app, site, tab):  # noqa: F811
    await save(app, "typed", TYPED)
    await tab.goto(site[1])
    await tab.goto(f"{site[0]}/saved/typed")
    form = tab.locator("form[action$='/typed/run']")
    typed = {"note": "\none\ntwo ", "price": "1234567890123456.10", "code": "1e3", "rate": "NaN"}
    for name, text in (typed | {"size": "12.50"}).items():
        await form.locator(f"[name='argument.{name}']").fill(text)
    await form.get_by_role("button", name="Run").first.click()
    await expect(form.get_by_role("alert")).to_have_text("rate must be a number, not 'NaN'.")
    await assert_usable(tab)
    await form.locator("[name='argument.rate']").fill(".5")
    await form.get_by_role("button", name="Run").first.click()
    await expect(tab.locator("#result")).to_contain_text("Decimal('1234567890123456.10') '1e3' 0.5")
    await expect(tab.locator("#result")).to_contain_text(r"'\none\ntwo ' '12.50'")


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        *(
            (either(TEXT, WHOLE), text, text)
            for text in ("12.50", "1e3", "007", "-0", " 1", "null")
        ),
        (either(TEXT, WHOLE), "12", 12),
        (either(TEXT, FLOAT), "NaN", "NaN"),
        (either(TEXT, FLOAT), "0.12345678901234567890", "0.12345678901234567890"),
        (either(TEXT, NULL), "null", "null"),
        (either(TEXT, {"type": "array"}), '["a"]', ["a"]),
        (either(WHOLE, NULL), "None", None),
        (either(DECIMAL, NULL), " 12.50", "12.50"),
        (WHOLE, "9007199254740993.0", 9007199254740993),
        (WHOLE, "007", 7),
        (FLOAT, "0.10000000000000001", 0.1),
        ({"type": "array", "items": DECIMAL}, "[12.50, 3]", ["12.50", 3]),
        ({"type": "object", "properties": {"a": DECIMAL}}, '{"a": 1.10}', {"a": "1.10"}),
        ({"$ref": "#/$defs/Size"}, '"1"', "1"),
        ({"$ref": "#/$defs/Size"}, "1", 1),
        ({"$ref": "#/$defs/Loop"}, "a b", "a b"),
        ({}, "Infinity", "Infinity"),
    ],
)
def test_typed_text_keeps_its_meaning(field, text, value):
    assert repr(arguments_from(schema_of(field), {"argument.x": text})) == repr({"x": value})


@pytest.mark.parametrize(
    ("field", "text"),
    [
        *(
            (FLOAT, text)
            for text in ("NaN", "inf", "1e999", "1e-999", "1,5", "1234567890123456.10")
        ),
        *((WHOLE, text) for text in ("1.5", " ", "true", "9" * 5000)),
        *((DECIMAL, text) for text in ("NaN", "1,50")),
        *(({"type": "array"}, text) for text in ("[NaN]", "[1e999]", "{}", "[" * 100_000)),
        ({"type": "boolean"}, "maybe"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_refusal_names_the_field(field, text):
    with pytest.raises(InvalidInput, match=r"^x\b"):
        arguments_from(schema_of(field), {"argument.x": text})


@pytest.mark.parametrize("text", ['{"a": 1, "a": 2}', '{"a": 1234567890123456.10}'])
def test_an_edit_that_would_lose_a_part_is_refused(text):
    with pytest.raises(InvalidInput, match=r"^'?a\b"):
        parse_arguments(text)


def test_a_form_that_is_left_alone_gives_the_stored_values_back():
    fields = {"empty": TEXT, "none": either(TEXT, NULL), "lines": TEXT, "id": either(TEXT, WHOLE)}
    schema = {"properties": fields | {"a\nb": WHOLE}, "additionalProperties": False}
    stored = {"empty": "", "none": None, "lines": "\na\r\nb", "id": "12", "a\nb": 1, "gone": "5"}
    shown = {each.key: each.text for each in controls_of(schema, stored) if each.text}
    assert arguments_from(schema, shown, stored) == stored
    del shown["argument.gone"]
    assert "gone" not in arguments_from(schema, shown, stored)
    with pytest.raises(InvalidInput, match="takes no argument 'channel'"):
        arguments_from(schema, {"argument.channel": "#a"})
