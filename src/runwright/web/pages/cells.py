"""What the notebook's script asks of one cell."""

import base64
from collections.abc import Coroutine
from typing import Any

from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, PlainTextResponse, Response

from runwright.errors import NotFound
from runwright.notebooks.html.blocks import SVG, image_type
from runwright.notebooks.model import CellOutput, CellType, NewCell
from runwright.notebooks.service import Caller
from runwright.web.site import Routes, Visit

# A browser has six connections, so a longer cell goes on after its request.
WAIT_SECONDS = 0.25
# Opened in a tab of its own, an SVG is a document. This gives it no script and no origin.
IMAGE_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class Addition(BaseModel):
    type: CellType = "code"
    content: str = ""
    filename: str | None = None
    index: int | None = None


class Edit(BaseModel):
    content: str
    version: int
    filename: str | None = None


class Move(BaseModel):
    index: int


class Limit(BaseModel):
    timeout: float | None = Field(None, allow_inf_nan=False)


async def add(visit: Visit) -> Response:
    new = await visit.json(Addition)
    cell = NewCell(type=new.type, content=new.content, filename=new.filename)
    added = await visit.app.notebooks.add_cell(visit.user, visit["id"], cell, new.index)
    return JSONResponse({"id": added.id}, 201)


async def source(visit: Visit) -> Response:
    """Highlighted, for a cell that has come into view."""
    return await visit.page("source.html", cell=await visit.app.notebooks.cell(*_which(visit)))


async def edit(visit: Visit) -> Response:
    new = await visit.json(Edit)
    cell = await visit.app.notebooks.update_cell(
        *_which(visit), new.content, new.version, filename=new.filename, author="person"
    )
    return JSONResponse({"version": cell.version})


async def move(visit: Visit) -> Response:
    await visit.app.notebooks.move_cell(*_which(visit), (await visit.json(Move)).index)
    return Response(status_code=204)


async def delete(visit: Visit) -> Response:
    await visit.app.notebooks.delete_cell(*_which(visit))
    return Response(status_code=204)


async def run(visit: Visit) -> Response:
    timeout, caller = (await visit.json(Limit)).timeout, Caller(on_page=True)
    await visit.app.notebooks.cell(*_which(visit))
    running = visit.app.notebooks.execute(*_which(visit), timeout, caller)
    return await _start(visit, running, caller)


async def run_all(visit: Visit) -> Response:
    notebooks, timeout = visit.app.notebooks, (await visit.json(Limit)).timeout
    await notebooks.get(visit.user, visit["id"])
    caller = Caller(on_page=True)

    async def every_cell() -> None:
        async for _ in notebooks.execute_all(
            visit.user, visit["id"], timeout=timeout, caller=caller
        ):
            pass

    return await _start(visit, every_cell(), caller)


async def stop(visit: Visit) -> Response:
    await visit.app.notebooks.stop(*_which(visit))
    return Response(status_code=204)


async def whole_output(visit: Visit) -> Response:
    output = await _output(visit)
    texts = [output.stdout, *(shown.text for shown in output.displays), output.stderr]
    return PlainTextResponse("\n".join(filter(None, texts)))


async def image(visit: Visit) -> Response:
    displays, number = (await _output(visit)).displays, int(visit["number"])
    if number >= len(displays) or not (kind := image_type(displays[number])):
        raise NotFound("The cell's latest output has no such image.")
    text = displays[number].data[kind]
    try:
        content = text.encode() if kind == SVG else base64.b64decode(text)
    except ValueError:
        raise NotFound("The cell gave an image that is not valid base64.") from None
    return Response(content, headers={"Content-Security-Policy": IMAGE_POLICY}, media_type=kind)


def _which(visit: Visit) -> tuple[str, str, str]:
    return visit.user, visit["id"], visit["cell"]


async def _output(visit: Visit) -> CellOutput:
    return await visit.app.notebooks.output(*_which(visit)) or CellOutput()


async def _start(visit: Visit, work: Coroutine[Any, Any, object], caller: Caller) -> Response:
    task = await visit.app.background.run(visit.user, work, WAIT_SECONDS)
    if task.done():
        task.result()
        return Response(status_code=204)
    await caller.leave()
    return Response(status_code=202)


CELL = "/notebooks/{id}/cells/{cell}"
routes: Routes = {
    "POST /notebooks/{id}/cells": add,
    "POST /notebooks/{id}/run": run_all,
    f"GET {CELL}/source": source,
    f"POST {CELL}/edit": edit,
    f"POST {CELL}/move": move,
    f"POST {CELL}/delete": delete,
    f"POST {CELL}/run": run,
    f"POST {CELL}/stop": stop,
    f"GET {CELL}/output": whole_output,
    f"GET {CELL}/images/{{number:int}}": image,
}
