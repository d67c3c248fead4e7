"""The public surface, one fact a line. `make surface` adds new facts to surface.txt.

A released fact may never go, so this only adds.
"""

import asyncio
import dataclasses
import importlib
import inspect
import json
import pkgutil
import tempfile
from pathlib import Path

import httpx2
import typer

import mcp_agent
import runwright
from runwright import api
from runwright.cli.main import root
from runwright.settings import Settings, variable_names
from runwright.web.application import PRIVATE_ROUTES
from runwright.web.pages import signin
from tests.support.server import serve, serve_http

SNAPSHOT = Path(__file__).with_name("surface.txt")
MORE_MODULES = ["runwright.testing", "runwright.sandbox.guest.sandbox_py"]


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


def mcp_facts():
    tools, resources, templates, prompts = asyncio.run(mcp_lists())
    for tool in tools:
        yield f"tool {tool.name}"
        yield from schema_facts(f"tool {tool.name} takes ", tool.input_schema, tool.input_schema)
        yield from schema_facts(f"tool {tool.name} gives ", tool.output_schema, tool.output_schema)
    yield from (f"resource {resource.uri}" for resource in resources)
    yield from (f"resource {template.uri_template}" for template in templates)
    for prompt in prompts:
        for argument in prompt.arguments:
            yield f"prompt {prompt.name} {argument.name}{'' if argument.required else '?'}"


def schema_facts(place, schema, whole):
    if "$ref" in schema:
        schema = whole["$defs"][schema["$ref"].rpartition("/")[2]]
    for option in schema.get("anyOf", []):
        yield from schema_facts(place, option, whole)
    for keyword in ("type", "enum"):
        found = schema.get(keyword, [])
        for value in found if isinstance(found, list) else [found]:
            yield f"{place}: {value if keyword == 'type' else json.dumps(value)}"
    if isinstance(schema.get("items"), dict):
        yield from schema_facts(f"{place}[]", schema["items"], whole)
    for name, inner in schema.get("properties", {}).items():
        optional = "takes" in place and name not in schema.get("required", [])
        yield from schema_facts(f"{place}.{name}{'?' * optional}", inner, whole)


def commands(command=None, name="runwright"):
    command = command or typer.main.get_command(root)
    yield name, command
    if hasattr(command, "list_commands"):
        for each in command.list_commands(None):
            yield from commands(command.get_command(None, each), f"{name} {each}")


def command_facts():
    for name, command in commands():
        yield f"command {name}"
        for parameter in command.params:
            yield from (f"command {name} {option}" for option in parameter.opts)
    for field in Settings.model_fields:
        yield from (f"setting {field} {variable}" for variable in variable_names(field))


def route_facts():
    yield from (f"route {address}" for address in (*PRIVATE_ROUTES, *signin.public_routes))
    with tempfile.TemporaryDirectory() as home, serve_http(home) as server:
        for path in ("/", "/mcp", "/healthz", "/metrics"):
            if httpx2.get(server.url + path).status_code != 404:
                yield f"route {path} of serve --http"


def python_facts():
    yield from (f"python runwright.{name}" for name in runwright.__all__)
    names = list(MORE_MODULES)
    for package in (api, mcp_agent):
        found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        names += [module.name for module in found if "._" not in module.name]
    for module in map(importlib.import_module, ["mcp_agent", *names]):
        for name, value in vars(module).items():
            own = getattr(value, "__module__", None) == module.__name__
            if name in getattr(module, "__all__", []) or (own and not name.startswith("_")):
                yield from object_facts(f"python {module.__name__}.{name}", value)


def object_facts(place, value):
    yield place
    if inspect.isclass(value):
        if dataclasses.is_dataclass(value) or issubclass(value, dict):
            yield from (f"{place}.{field}" for field in value.__annotations__)
        for name, member in vars(value).items():
            if not name.startswith("_") or name == "__init__":
                yield from object_facts(f"{place}.{name}", getattr(member, "__func__", member))
    elif inspect.isfunction(value):
        for index, parameter in enumerate(inspect.signature(value).parameters.values()):
            position = "keyword" if parameter.kind >= parameter.KEYWORD_ONLY else index
            optional = parameter.default is not parameter.empty
            yield f"{place}({position}: {parameter.name}{'?' * optional})"


def current():
    return {*mcp_facts(), *command_facts(), *route_facts(), *python_facts()}


def recorded():
    return set(SNAPSHOT.read_text().splitlines()) if SNAPSHOT.exists() else set()


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{fact}\n" for fact in sorted(recorded() | current())))
