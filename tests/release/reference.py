"""Writes the reference pages from the code: `make reference`."""

import asyncio
import functools
import json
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
Each setting is a variable, a flag of every command, a key of `settings.toml` in the home, and a keyword of the [Python API](python-api.md). A flag wins over a variable, and that over the file. A bad value is an error. Lists are comma-separated. Sizes take units, as in `512MiB`. Give keys as variables or in the file, since other users of a machine can see a command line.

```toml
mount = ["~/data", "/srv/out:rw"]
read_only = true
memory_limit = "4GiB"
```

The file gives all commands on a home the same settings. A key is its flag's name with `_`, there are no sections, paths start with `/` or `~`, and `home` can't be set there. A process reads it once, when it starts. To undo one of its grants for one command, give the flag `''`, or `--no-` before a switch.

`runwright settings` shows each value and where it comes from, and the command that starts a worker with the same rights.
"""  # noqa: E501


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
                f"`{flag_name(name)}`",
                ", ".join(f"`{variable}`" for variable in variable_names(name)),
                default_of(field),
                field.description,
            )
            for name, field in group.model_fields.items()
            if name in group.__annotations__
        ]
        if not rows:  # The group only joins others.
            continue
        page += f"\n## {group.__name__.removesuffix('Settings')}\n\n"
        page += table(("flag", "variable", "default", "meaning"), rows)
    return page


def type_of(schema):
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if "anyOf" in schema:
        return " or ".join(map(type_of, schema["anyOf"]))
    if "properties" in schema:
        return "{" + ", ".join(f"`{name}`" for name in schema["properties"]) + "}"
    if "items" in schema:
        return f"list of {type_of(schema['items'])}"
    return str(schema.get("type", "any"))


def result_fields(schema, whole):
    if "$ref" in schema:
        schema = whole["$defs"][schema["$ref"].rpartition("/")[2]]
    nested = [name for option in schema.get("anyOf", []) for name in result_fields(option, whole)]
    return list(dict.fromkeys([*schema.get("properties", {}), *nested]))


def tool_section(tool):
    schema = tool.input_schema
    rows = [
        (
            f"`{name}`",
            type_of(argument),
            "required"
            if name in schema.get("required", [])
            else json.dumps(argument["default"])
            if "default" in argument
            else "",
            argument.get("description", ""),
        )
        for name, argument in schema.get("properties", {}).items()
    ]
    arguments = table(("argument", "type", "default", "meaning"), rows) + "\n" if rows else ""
    fields = ", ".join(f"`{name}`" for name in result_fields(*[tool.output_schema] * 2))
    return f"\n### `{tool.name}`\n\n{tool.description}\n\n{arguments}Gives {fields}.\n"


@functools.cache
def reference_page():
    tools, resources, templates, prompts = asyncio.run(mcp_lists())
    page = f"# Commands and MCP tools\n\n{NOTE}\n## Commands\n\n"
    page += "Exit codes: 0 for success, 1 when the work failed, 2 for bad usage or input. "
    page += "Every [setting](settings.md) is a flag too.\n\n"
    rows = [
        (
            f"`{name}`",
            " ".join(
                f"`{each.opts[0] if each.opts[0].startswith('-') else each.opts[0].upper()}`"
                for each in command.params
            ),
            " ".join(command.help.partition("\n\n")[0].split()),
        )
        for name, command in commands()
        if not hasattr(command, "list_commands")
    ]
    page += table(("command", "takes", "does"), rows)
    page += (
        "\n## Tools\n\nA result is a JSON object, in `structuredContent` and as the first text "
        'block. A refused call has `isError` and `{"error": "cause and fix"}`. Code that ran and '
        "failed is a normal result with `success: false`.\n"
    )
    page += "".join(map(tool_section, tools))
    uris = [(f"`{each.uri}`", each.description) for each in resources]
    uris += [(f"`{each.uri_template}`", each.description) for each in templates]
    page += "\n## Resources\n\n" + table(("URI", "holds"), uris)
    rows = [
        (f"`{each.name}`", ", ".join(f"`{one.name}`" for one in each.arguments), each.description)
        for each in prompts
    ]
    return page + "\n## Prompts\n\n" + table(("prompt", "arguments", "does"), rows)


PAGES = {DOCS / "settings.md": settings_page, DOCS / "reference.md": reference_page}

if __name__ == "__main__":
    for path, write in PAGES.items():
        path.write_text(write())
