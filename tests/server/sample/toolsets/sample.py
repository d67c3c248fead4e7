import asyncio
import os
import subprocess
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from runwright import NotFound
from runwright.server.toolset import Arguments, Call, Image, ListedResource, Toolset

toolset = Toolset(instructions="For tests.")


class Value(BaseModel):
    value: Any = None


class Role(BaseModel):
    title: str | None = None
    stack: list[str] = []


class Echo(Arguments):
    text: str
    count: int = Field(3, alias="howMany", ge=0)
    flag: bool | None = None
    names: list[str] = Field(default_factory=list)
    role: Role | None = None
    kind: Literal["a", "b"] = "a"


@toolset.tool(read_only=True)
async def echo(call: Call, arguments: Echo) -> Value:
    """Gives its arguments
    back."""
    return Value(value=arguments.model_dump())


@toolset.tool(read_only=True)
async def whoami(call: Call) -> Value:
    """Tells who is calling."""
    kernels = call.app.settings.max_kernels_per_user
    return Value(value={"user": call.user, "remote": call.remote, "kernels": kernels})


class Trouble(Arguments):
    kind: Literal["unknown", "bug", "noise", "surrogate", "nan", "deep", "image"]


@toolset.tool(task=True)
async def trouble(call: Call, arguments: Trouble) -> Value:
    """Does something awkward."""
    match arguments.kind:
        case "unknown":
            raise NotFound("No such thing. List them.")
        case "bug":
            raise KeyError("a secret")
        case "noise":
            print("noise")
            os.write(1, b"noise")
            subprocess.run(["sh", "-c", "echo noise; cat"], check=True)
        case "surrogate":
            return Value(value="a\ud800b")
        case "nan":
            return Value(value=float("nan"))
        case "deep":
            nested = []
            for _ in range(230):
                nested = [nested]
            return Value(value=nested)
        case "image":
            call.images.append(Image("aGk="))
    return Value()


class Gate(Arguments):
    folder: Path


@toolset.tool(task=True)
async def gate(call: Call, arguments: Gate) -> Value:
    """Makes the file `started`, and waits for `open`. If cancelled, it makes `cleaned`."""
    call.progress("At the gate")
    (arguments.folder / "started").touch()
    try:
        await asyncio.sleep(0.05)
        while not (arguments.folder / "open").exists():
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        await asyncio.sleep(0.02)
        (arguments.folder / "cleaned").touch()
        raise
    return Value(value="through")


@toolset.resource("sample://about", "text/plain")
async def about(call: Call) -> str:
    """A fixed text."""
    return "About"


@toolset.resource("sample://pair/{left}/{right}")
async def pair(call: Call, left: str, right: str) -> Value:
    """Both variables."""
    if left == "missing":
        raise NotFound("No such pair.")
    return Value(value=[left, right])


@toolset.listing
async def own_pairs(call: Call) -> list[ListedResource]:
    return [ListedResource(f"sample://pair/{call.user}/1", "Mine")]


class Greeting(Arguments):
    name: str = Field(description="Whom to greet.")
    times: int = 1


@toolset.prompt
async def greet(call: Call, arguments: Greeting) -> str:
    """Greets."""
    return f"Hello {arguments.name}!" * arguments.times
