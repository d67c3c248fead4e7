"""Writes the reference pages from the code: `make reference`."""

import asyncio
import functools
import json
import re
import tempfile
from pathlib import Path

import typer
from pydantic import ByteSize

from runwright.cli.main import root
from runwright.settings import Settings, flag_name, variable_names
from tests.support.server import serve

DOCS = Path(__file__).resolve().parents[2] / "docs"
NOTE = "<!-- Written from the code by `make reference`. -->\n"
SETTINGS_INTRODUCTION = """\
Each setting is a flag of every command, a variable, a key of `settings.toml` in the home, and a keyword of the [Python API](python-api.md). A flag wins over a [secret](service.md#secrets), that over a variable, and that over the file. A command warns of most flags that it doesn't use. Lists are comma-separated. Store keys as secrets, since other users of a machine can see a command line.

```toml
mount = ["~/data", "/srv/out:rw"]
read_only = true
memory_limit = "4GiB"
```

The file has no sections, its paths start with `/` or `~`, and it can't set `home`. A process reads it when it starts. To undo one of its grants for one command, give the flag `''`, or `--no-` before a switch. `runwright settings` shows where the file goes, and where each value comes from.
"""  # noqa: E501
TOOLS_INTRODUCTION = """\
A result is a JSON object, in `structuredContent` and as the first text block. A refused call has `isError` and `{"error": "cause and fix"}`. Code that ran and failed is a normal result with `success: false`.

Below, an argument is text unless it has a type, and `?` marks an optional one. `timeout` and `wait` are in seconds: a call answers within its `wait`, while its work [goes on](notebooks.md#start-and-come-back). `echo` sends the text back. Two sets of fields come in several results:
"""  # noqa: E501
SHARED_ARGUMENTS = ("timeout", "wait", "echo")
# Each name stands for the fields of one tool's result, less those that are listed after it.
SHARED_FIELDS = {
    "a cell's result": ("cell_execute", "cellId"),
    "a run's result": ("smartspawn_run_result",),
}


async def mcp_lists():
    with tempfile.TemporaryDirectory() as home:
        async with serve(home) as session:
            client = session.client
            return (
                (await client.list_tools()).tools,
                (await client.list_resources()).resources,
                (await client.list_resource_templates()).resource_templates,
                (await client.list_prompts()).prompts,
            )


def commands(command=None, name="runwright"):
    command = command or typer.main.get_command(root)
    yield name, command
    if hasattr(command, "list_commands"):
        for each in command.list_commands(None):
            yield from commands(command.get_command(None, each), f"{name} {each}")


def table(header, rows):
    def line(cells):
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"

    return line(header) + line(["---"] * len(header)) + "".join(map(line, rows))


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def default_of(field):
    if field.default_factory:
        return "the platform's"
    value = field.default
    if isinstance(value, ByteSize):
        return value.human_readable().replace(".0", "")
    if isinstance(value, list):
        return ",".join(value)
    return "" if value in (None, {}) else f"`{value}`" if isinstance(value, str) else f"{value}"


def settings_page():
    page = f"# Settings and limits\n\n{NOTE}\n{SETTINGS_INTRODUCTION}"
    for group in reversed(Settings.__bases__):
        rows = [
            (
                listed([flag_name(name), *variable_names(name)]),
                default_of(field),
                field.description,
            )
            for name, field in group.model_fields.items()
            if name in group.__annotations__
        ]
        if not rows:  # The group only joins others.
            continue
        page += f"\n## {group.__name__.removesuffix('Settings')}\n\n"
        page += table(("flag, variable", "default", "meaning"), rows)
    return page


def type_of(schema):
    if "enum" in schema:
        return "|".join(schema["enum"])
    if "anyOf" in schema:
        return "|".join(map(type_of, schema["anyOf"]))
    if "properties" in schema:
        return "{" + ", ".join(schema["properties"]) + "}"
    if "items" in schema:
        return f"{type_of(schema['items'])}[]"
    return str(schema.get("type", "any"))


def result_fields(schema, whole):
    if "$ref" in schema:
        schema = whole["$defs"][schema["$ref"].rpartition("/")[2]]
    nested = [name for option in schema.get("anyOf", []) for name in result_fields(option, whole)]
    return list(dict.fromkeys([*schema.get("properties", {}), *nested]))


def fields_of(tool):
    return result_fields(tool.output_schema, tool.output_schema)


def shared_fields(tools):
    fields = {tool.name: fields_of(tool) for tool in tools}
    return {
        title: [name for name in fields[tool] if name not in left_out]
        for title, (tool, *left_out) in SHARED_FIELDS.items()
    }


def tool_section(tool, shared):
    arguments, meanings = [], ""
    for name, schema in tool.input_schema.get("properties", {}).items():
        text = name if name in tool.input_schema.get("required", []) else f"{name}?"
        if (kind := type_of(schema)) != "string":
            text += f": {kind}"
        if "default" in schema:
            text += f"={json.dumps(schema['default'])}"
        arguments.append(text)
        if "description" in schema and name not in SHARED_ARGUMENTS:
            meanings += f"- `{name}`: {schema['description']}\n"
    fields, gives = fields_of(tool), []
    for title, names in shared.items():
        if set(names) <= set(fields):
            fields = [name for name in fields if name not in names]
            gives.append(title)
    gives += [listed(fields)] if fields else []
    sentences = [f"Takes {listed(arguments)}."] if arguments else []
    sentences += [f"Gives {' and '.join(gives)}."] if gives else []
    parts = [f"### `{tool.name}`", tool.description, " ".join(sentences), meanings.rstrip()]
    return "".join(f"\n{part}\n" for part in parts if part)


def parameters_of(command):
    names = [each.opts[0] for each in command.params]
    return [name if name.startswith("-") else name.upper() for name in names]


def commands_section():
    leaves = {name: each for name, each in commands() if not hasattr(each, "list_commands")}
    without_json = [name for name, each in leaves.items() if "--json" not in parameters_of(each)]
    rows = [
        (
            f"`{' '.join([name, *(one for one in parameters_of(each) if one != '--json')])}`",
            " ".join(each.help.partition("\n\n")[0].split()),
        )
        for name, each in leaves.items()
    ]
    return (
        "## Commands\n\nExit codes: 0 for success, 1 when the work failed, 2 for bad usage or "
        "input. `--help` explains each option, and every [setting](settings.md) is a flag too. "
        "All take `--json`, except "
        f"{listed(name.removeprefix('runwright ') for name in without_json)}.\n\n"
    ) + table(("command and options", "does"), rows)


@functools.cache
def served():
    return asyncio.run(mcp_lists())


def reference_page():
    tools, resources, templates, prompts = served()
    shared = shared_fields(tools)
    page = f"# Commands and MCP tools\n\n{NOTE}\n{commands_section()}"
    page += f"\n## Tools\n\n{TOOLS_INTRODUCTION}\n"
    page += "".join(
        f"- {title.capitalize()}: {listed(names)}.\n" for title, names in shared.items()
    )
    page += "".join(tool_section(tool, shared) for tool in tools)
    uris = [(f"`{each.uri}`", each.description) for each in resources]
    uris += [(f"`{each.uri_template}`", each.description) for each in templates]
    page += "\n## Resources\n\n" + table(("URI", "holds"), uris)
    rows = [
        (f"`{each.name}`", listed(one.name for one in each.arguments), each.description)
        for each in prompts
    ]
    return page + "\n## Prompts\n\n" + table(("prompt", "arguments", "does"), rows)


def public_names():
    """Each command, flag, tool, URI and prompt, with the names that belong to it."""
    tools, resources, templates, prompts = served()
    names = {name: parameters_of(command) for name, command in commands()}
    names |= {flag_name(name): variable_names(name) for name in Settings.model_fields}
    names |= {str(each.uri): [] for each in resources}
    names |= {each.uri_template: [] for each in templates}
    names |= {each.name: [one.name for one in each.arguments] for each in prompts}
    for tool in tools:
        names[f"{tool.name} gives"] = fields_of(tool)
        for name, schema in tool.input_schema.get("properties", {}).items():
            names[f"{tool.name} {name}"] = re.findall(r"\w+", type_of(schema))
    return {(owner, name) for owner, own in names.items() for name in ["", *own]}


PAGES = {DOCS / "settings.md": settings_page, DOCS / "reference.md": reference_page}

if __name__ == "__main__":
    for path, write in PAGES.items():
        path.write_text(write())
