"""Notebooks: the list, and one notebook with its changes and history."""

import re

from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile
from starlette.responses import Response

from runwright.errors import InvalidInput
from runwright.notebooks.model import Format, Language
from runwright.notebooks.service import HISTORY_PAGE, Caller
from runwright.web.site import Routes, Visit, download_headers, see_other

PAGE_SIZE = 50
UNTITLED = "Untitled"
FILE_TYPES = {
    "srcmd": ("src.md", "text/markdown"),
    "ipynb": ("ipynb", "application/x-ipynb+json"),
    "html": ("html", "text/html"),
}


class NotebookQuery(BaseModel):
    q: str = ""
    page: int = Field(1, ge=1, le=10**6)


class NewNotebook(BaseModel):
    title: str = ""
    language: Language = "python"


class Title(BaseModel):
    title: str


class HistoryQuery(BaseModel):
    before: int | None = None


class ChangesQuery(BaseModel):
    since: int = Field(0, ge=0, lt=2**31)


class DownloadQuery(BaseModel):
    format: Format = "srcmd"


class Update(BaseModel):
    revision: int
    title: str
    order: list[str] | None
    html: str
    """The cells that changed."""
    kernel: str
    is_busy: bool
    asking: list[str]
    """The running cells that wait for an approval."""


async def show_list(visit: Visit) -> Response:
    wanted = visit.query(NotebookQuery)
    offset = (wanted.page - 1) * PAGE_SIZE
    found = await visit.app.notebooks.search(visit.user, wanted.q, PAGE_SIZE, offset, in_cells=True)
    has_more = offset + PAGE_SIZE < found.total
    return await visit.page("notebooks.html", found=found, has_more=has_more, **dict(wanted))


async def create(visit: Visit) -> Response:
    new = await visit.form(NewNotebook)
    notebook = await visit.app.notebooks.create(
        visit.user, new.title.strip() or UNTITLED, new.language
    )
    visit.app.notebooks.warm(visit.user, notebook)
    return see_other(f"/notebooks/{notebook.id}")


async def import_file(visit: Visit) -> Response:
    async with visit.request.form(max_files=1) as form:
        file = form.get("file")
        if not isinstance(file, UploadFile) or not file.filename:
            raise InvalidInput("Choose a .src.md or .ipynb file to import.")
        content = await file.read()
    try:
        notebook = await visit.app.notebooks.open_content(visit.user, content, file.filename)
    except InvalidInput as error:
        raise InvalidInput(f"{file.filename[:200]} was not imported. {error}") from None
    return see_other(f"/notebooks/{notebook.id}")


async def show(visit: Visit) -> Response:
    whole = await visit.app.notebooks.changes(visit.user, visit["id"])
    kernel = await visit.app.notebooks.kernel_status(visit.user, visit["id"])
    return await visit.page(
        "notebook.html", notebook=whole.notebook, cells=whole.cells, kernel=kernel
    )


async def changes(visit: Visit) -> Response:
    new = await visit.app.notebooks.changes(
        visit.user, visit["id"], visit.query(ChangesQuery).since
    )
    html = new.cells and await visit.render("cells.html", notebook=new.notebook, cells=new.cells)
    kernel = await visit.app.notebooks.kernel_status(visit.user, visit["id"])
    update = Update(
        revision=new.notebook.revision,
        title=new.notebook.title,
        order=new.order,
        html=html or "",
        kernel=await visit.render("kernel.html", kernel=kernel),
        is_busy=kernel.is_busy,
        asking=await _cells_awaiting_approval(visit) if kernel.is_busy else [],
    )
    return Response(update.model_dump_json(), media_type="application/json")


async def _cells_awaiting_approval(visit: Visit) -> list[str]:
    user, notebook_id = visit.user, visit["id"]
    running = (await visit.app.notebooks.activity(user, notebook_id)).running
    pending = visit.app.approvals.pending_ids
    return [each for each in running if await pending(user, f"cell:{notebook_id}/{each}")]


async def download(visit: Visit) -> Response:
    format = visit.query(DownloadQuery).format
    notebook = await visit.app.notebooks.get(visit.user, visit["id"])
    text = await visit.app.notebooks.export(visit.user, notebook.id, format)
    suffix, media_type = FILE_TYPES[format]
    stem = "-".join(re.findall(r"\w+", notebook.title))[:60] or "notebook"
    return Response(text, headers=download_headers(f"{stem}.{suffix}"), media_type=media_type)


async def rename(visit: Visit) -> Response:
    await visit.app.notebooks.rename(visit.user, visit["id"], (await visit.json(Title)).title)
    return Response(status_code=204)


async def history(visit: Visit) -> Response:
    notebooks, ids = visit.app.notebooks, (visit.user, visit["id"])
    entries = await notebooks.history(*ids, before=visit.query(HistoryQuery).before)
    notebook, has_more = await notebooks.get(*ids), len(entries) == HISTORY_PAGE
    return await visit.page("history.html", notebook=notebook, entries=entries, has_more=has_more)


async def restore(visit: Visit) -> Response:
    entry_id = int(visit["number"])
    cell = await visit.app.notebooks.restore(visit.user, visit["id"], entry_id, "person")
    return see_other(f"/notebooks/{visit['id']}#cell-{cell.id}")


async def restart(visit: Visit) -> Response:
    await visit.app.notebooks.restart(visit.user, visit["id"], Caller(on_page=visit.can_approve))
    return Response(status_code=204)


async def delete(visit: Visit) -> Response:
    await visit.app.notebooks.delete(visit.user, visit["id"])
    return see_other("/notebooks")


routes: Routes = {
    "GET /notebooks": show_list,
    "POST /notebooks": create,
    "POST /notebooks/import": import_file,
    "GET /notebooks/{id}": show,
    "GET /notebooks/{id}/changes": changes,
    "GET /notebooks/{id}/download": download,
    "GET /notebooks/{id}/history": history,
    "POST /notebooks/{id}/history/{number:int}/restore": restore,
    "POST /notebooks/{id}/rename": rename,
    "POST /notebooks/{id}/restart": restart,
    "POST /notebooks/{id}/delete": delete,
}
