"""The endpoints by which the notebook page's script edits and runs cells."""

import asyncio
from typing import Any

from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from runwright.errors import Conflict
from runwright.notebooks.model import CellType, NewCell
from runwright.notebooks.service import Caller
from runwright.operations.service import ActiveOperation
from runwright.web.site import Routes, Visit

# A longer cell goes on after its request is answered, since a browser has only six connections.
WAIT_SECONDS = 0.25
BUSY = "Cells are running already. Wait for them, or press Stop all."


class CellText(BaseModel):
    type: CellType = "code"
    content: str = ""
    filename: str | None = None


class AddRequest(CellText):
    id: str | None = None
    """The page names a new cell itself, so that the person can type before the answer comes."""
    index: int | None = None


class EditRequest(BaseModel):
    content: str
    version: int


class RenameRequest(BaseModel):
    filename: str


class MoveRequest(BaseModel):
    index: int


class CellRunForm(BaseModel):
    timeout: float | None = Field(None, allow_inf_nan=False, title="Time limit")


class RunAllRequest(CellRunForm):
    past_errors: bool = False


async def add(visit: Visit) -> Response:
    new = await visit.json(AddRequest)
    cell = NewCell(**new.model_dump(exclude={"index"}))
    added = await visit.app.notebooks.add_cell(visit.user, visit["id"], cell, new.index, "person")
    return JSONResponse({"id": added.id}, 201)


async def set_aside(visit: Visit) -> Response:
    edit = NewCell(id=visit["cell"], **dict(await visit.json(CellText)))
    entry_id = await visit.app.notebooks.set_aside(visit.user, visit["id"], edit)
    return JSONResponse({"entry": entry_id}, 201)


async def source(visit: Visit) -> Response:
    """Return a cell's highlighted source, which the page asks for as the cell comes into view."""
    return await visit.page("source.html", cell=await visit.app.notebooks.cell(*cell_ids(visit)))


async def edit(visit: Visit) -> Response:
    new = await visit.json(EditRequest)
    cell = await visit.app.notebooks.update_cell(
        *cell_ids(visit), new.content, new.version, author="person"
    )
    return JSONResponse({"version": cell.version})


async def rename(visit: Visit) -> Response:
    notebooks, filename = visit.app.notebooks, (await visit.json(RenameRequest)).filename
    cell = await notebooks.cell(*cell_ids(visit))
    await notebooks.update_cell(
        *cell_ids(visit), cell.content, cell.version, filename=filename, author="person"
    )
    return Response(status_code=204)


async def move(visit: Visit) -> Response:
    await visit.app.notebooks.move_cell(*cell_ids(visit), (await visit.json(MoveRequest)).index)
    return Response(status_code=204)


async def delete(visit: Visit) -> Response:
    await visit.app.notebooks.delete_cell(*cell_ids(visit))
    return Response(status_code=204)


async def run(visit: Visit) -> Response:
    timeout = (await visit.json(CellRunForm)).timeout
    if await _is_under_way(visit):
        return Response(status_code=202)
    visit.app.operations.check_limit(visit.user)
    session = visit.app.notebooks.session(visit.user, visit["id"])
    caller = Caller(on_page=visit.can_approve)
    return await _answer(visit, session.start_cell(visit["cell"], timeout, caller))


async def run_all(visit: Visit) -> Response:
    notebooks, asked = visit.app.notebooks, await visit.json(RunAllRequest)
    await notebooks.get(visit.user, visit["id"])
    active = await notebooks.activity(visit.user, visit["id"])
    if active.running or active.queued:
        raise Conflict(BUSY)

    async def every_cell() -> None:
        async for _ in notebooks.execute_all(
            visit.user,
            visit["id"],
            allow_errors=asked.past_errors,
            timeout=asked.timeout,
            caller=Caller(on_page=visit.can_approve),
        ):
            pass

    visit.app.operations.check_limit(visit.user)
    operation = visit.app.operations.create(visit.user, "run_all")
    visit.app.operations.start(operation, every_cell)
    return await _answer(visit, operation)


async def stop(visit: Visit) -> Response:
    await visit.app.notebooks.stop(*cell_ids(visit))
    return Response(status_code=204)


async def stop_all(visit: Visit) -> Response:
    await visit.app.notebooks.stop_all(visit.user, visit["id"])
    return Response(status_code=204)


def cell_ids(visit: Visit) -> tuple[str, str, str]:
    return visit.user, visit["id"], visit["cell"]


async def _is_under_way(visit: Visit) -> bool:
    """Whether the cell, as it is now, is running or waiting to."""
    notebooks = visit.app.notebooks
    cell = await notebooks.cell(*cell_ids(visit))
    active = await notebooks.activity(visit.user, visit["id"])
    output = await notebooks.stored_output(*cell_ids(visit)) if cell.id in active.running else None
    return cell.id in active.queued or bool(output and output.cell_version == cell.version)


async def _answer(visit: Visit, operation: ActiveOperation[Any]) -> Response:
    """Wait briefly for the operation. Answer 204 if it ends, and 202 if it goes on."""
    waiting = asyncio.wait([operation.task], timeout=WAIT_SECONDS)
    await visit.app.operations.wait_or_detach(operation, waiting)
    if not operation.has_ended:
        return Response(status_code=202)
    await operation.result()
    return Response(status_code=204)


CELL = "/notebooks/{id}/cells/{cell}"
routes: Routes = {
    "POST /notebooks/{id}/cells": add,
    "POST /notebooks/{id}/run": run_all,
    "POST /notebooks/{id}/stop": stop_all,
    f"GET {CELL}/source": source,
    f"POST {CELL}/edit": edit,
    f"POST {CELL}/set-aside": set_aside,
    f"POST {CELL}/rename": rename,
    f"POST {CELL}/move": move,
    f"POST {CELL}/delete": delete,
    f"POST {CELL}/run": run,
    f"POST {CELL}/stop": stop,
}
