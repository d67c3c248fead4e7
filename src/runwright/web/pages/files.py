"""Lists, uploads, downloads and deletes the files in a notebook's folder. Transfers stream."""

from starlette.responses import JSONResponse, Response, StreamingResponse

from runwright.notebooks.service import Caller
from runwright.notebooks.transfer import NotebookFiles
from runwright.web.site import DOWNLOAD_TYPE, Routes, Visit, download_headers

IMAGE_TYPES = {name: f"image/{name}" for name in ("png", "jpeg", "gif", "webp", "avif")}
IMAGE_TYPES |= {"jpg": "image/jpeg", "svg": "image/svg+xml"}


async def show(visit: Visit) -> Response:
    listing = await _files(visit).list()
    accepted = visit.request.headers.get("accept", "")
    if "application/json" in accepted and "text/html" not in accepted:
        return JSONResponse(listing.model_dump())
    notebook = await visit.app.notebooks.get(visit.user, visit["id"])
    return await visit.page("files.html", notebook=notebook, listing=listing)


async def download(visit: Visit) -> Response:
    files, path = _files(visit), visit["path"]
    first = await files.read(path)
    headers, media_type = download_headers(path), DOWNLOAD_TYPE
    if "image" in visit.request.query_params:  # An image element ignores that it is a download.
        media_type = IMAGE_TYPES.get(path.rpartition(".")[2].lower(), media_type)
    headers["Content-Length"] = str(first.size)
    return StreamingResponse(files.stream(path, first), headers=headers, media_type=media_type)


async def upload(visit: Visit) -> Response:
    await visit.app.notebooks.get(visit.user, visit["id"])
    declared = int(visit.request.headers.get("content-length", 0))
    size = await _files(visit).write(visit["path"], visit.request.stream(), declared)
    return JSONResponse({"size": size}, 201)


async def delete(visit: Visit) -> Response:
    await _files(visit).delete(visit["path"])
    return Response(status_code=204)


def _files(visit: Visit) -> NotebookFiles:
    # Agents upload large files here with their tokens, and must not get a person's rights.
    is_person = visit.can_approve and "authorization" not in visit.request.headers
    return visit.app.notebooks.files(visit.user, visit["id"], Caller(on_page=is_person))


FILE = "/notebooks/{id}/files/{path:path}"
routes: Routes = {
    "GET /notebooks/{id}/files": show,
    f"GET {FILE}": download,
    f"PUT {FILE}": upload,
    f"DELETE {FILE}": delete,
}
