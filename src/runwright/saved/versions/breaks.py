"""Finds the schedules and the saved tools that would fail with a tool's new version."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence

from runwright.errors import InvalidInput
from runwright.gate.arguments import ArgumentCheck
from runwright.gate.policy import is_in_uses
from runwright.json_values import JsonObject, as_list, as_object
from runwright.names import python_name
from runwright.rights import MOUNT
from runwright.saved import code, uses
from runwright.saved.records import Definition, SavedTool
from runwright.tools.python.signatures import parameters
from runwright.tools.source import SAVED, Tool

MOST_LISTED = 20


def find_breaks(
    old: SavedTool, new: Definition, scheduled: Mapping[str, JsonObject], tools: Sequence[SavedTool]
) -> list[str]:
    """Describes, in a sentence each, what works with the old version and not with the new one.

    `scheduled` has the arguments of the tool's schedules, by their ids.
    """
    found = []
    for schedule_id, arguments in scheduled.items():
        problem = misfit(new.input_schema, arguments)
        if problem and not misfit(old.input_schema, arguments):
            found.append(f"The arguments of the schedule {schedule_id} don't fit: {problem}.")
    for caller in callers(tools, old.name):
        found += [f"{caller.name} {problem}." for problem in _problems(caller, old, new)]
    return found[:MOST_LISTED]


def callers(tools: Sequence[SavedTool], name: str) -> list[SavedTool]:
    """Lists the tools that may call this one, and name it or a tool that does."""
    allowed = {t.name: t for t in tools if t.name != name and is_in_uses(t.uses, SAVED, name)}
    found, called = [], [name]
    while called:
        inner = called.pop()
        for each in [tool for tool in allowed.values() if mentions(tool.code, inner)]:
            found.append(allowed.pop(each.name))
            called.append(each.name)
    return found


def mentions(text: str, name: str) -> bool:
    return re.search(rf"\b({re.escape(name)}|{python_name(name)})\b", text) is not None


def _problems(caller: SavedTool, old: SavedTool, new: Definition) -> Iterator[str]:
    gained = (each for each in new.uses if each not in old.uses and not each.startswith(MOUNT))
    if barred := [each for each in gained if not uses.covers(caller.uses, each)]:
        yield f"calls it, and may not use {', '.join(barred)} until it is saved again"
    if not mentions(caller.code, old.name):
        return
    calls = _calls_of(caller, old.name)
    for call in calls:
        if (problem := _call_misfit(call, old, new)) and not _call_misfit(call, old, old):
            yield f"calls it on line {call.lineno}, where {problem}"
    if not calls and (problem := _stricter(old.input_schema, new.input_schema)):
        yield f"calls it, and {problem}"
    before, after = old.output_schema or {}, new.output_schema or {}
    if "type" in before and "type" in after and before["type"] != after["type"]:
        yield f"gets its result, whose type was {before['type']} and is now {after['type']}"
    elif "properties" in after and (gone := _fields(before) - _fields(after)):
        yield f"gets its result, which no longer has {', '.join(sorted(gone))}"


def _calls_of(caller: SavedTool, name: str) -> list[ast.Call]:
    """Returns the calls `saved.NAME(...)`, or none unless all its arguments can be read there."""
    if caller.is_notebook or any(
        each == name for _, each in uses.CALL_BY_NAME.findall(caller.code)
    ):
        return []
    nodes = (node for node in ast.walk(code.parse(caller.code)) if isinstance(node, ast.Call))
    calls = [each for each in nodes if getattr(each.func, "attr", None) == python_name(name)]
    calls = [each for each in calls if SAVED in ast.unparse(each.func).split(".")]
    is_spread = any(isinstance(value, ast.Starred) for each in calls for value in each.args)
    return [] if is_spread or any(not k.arg for each in calls for k in each.keywords) else calls


def _call_misfit(call: ast.Call, old: Definition, new: Definition) -> str | None:
    before, after = (
        [each.name for each in parameters(Tool("", "", version.input_schema))]
        for version in (old, new)
    )
    count = len(call.args)
    if count > len(after):
        return "it gives too many arguments"
    for was, now in zip(before[:count], after, strict=False):
        if was != now and (was in after or now in before):  # Otherwise it was only renamed.
            return f"its value for {was} would go to {now}"
    given = dict(zip(after, call.args, strict=False)) | {str(k.arg): k.value for k in call.keywords}
    arguments, properties = dict.fromkeys(given, ...), as_object(new.input_schema.get("properties"))
    for name, node in given.items():
        with contextlib.suppress(ValueError, TypeError):
            arguments[name] = json.loads(json.dumps(ast.literal_eval(node)))
    unknown = {name: True for name in properties if arguments.get(name) is ...}
    return misfit(new.input_schema | {"properties": properties | unknown}, arguments)


def _stricter(old: JsonObject, new: JsonObject) -> str | None:
    """Says how a schema refuses arguments that the old one took, if it evidently does."""
    if needed := {*as_list(new.get("required"))} - {*as_list(old.get("required"))}:
        return f"it now requires {', '.join(sorted(needed))}"
    if new.get("additionalProperties") is False and (gone := _fields(old) - _fields(new)):
        return f"it no longer takes {', '.join(sorted(gone))}"
    for name in sorted(_fields(old) & _fields(new)):
        was, now = (as_object(each["properties"][name]).get("type") for each in (old, new))
        if was and now and was != now and (was, now) != ("integer", "number"):
            return f"{name} was of the type {was}, and is now {now}"
    return None


def _fields(schema: JsonObject) -> set[str]:
    return set(as_object(schema.get("properties")))


def misfit(schema: JsonObject, arguments: JsonObject) -> str | None:
    """Says why a schema refuses some arguments, if it does."""
    try:
        ArgumentCheck(schema)(arguments)
    except InvalidInput as error:
        return str(error)
    return None
