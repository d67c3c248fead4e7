"""The tools for the files in a notebook's working folder."""

import base64
from urllib.parse import quote

from pydantic import Field
from pydantic_core import to_json

from runwright.errors import InvalidInput
from runwright.json_values import OMIT_IF_NONE
from runwright.notebooks.folder import as_text
from runwright.notebooks.model import FileInfo
from runwright.server.results import IMAGE_SIGNATURES, attach_bundles
from runwright.server.toolset import Call
from runwright.server.toolsets.notebooks.shapes import Acknowledged, NotebookRef, toolset
from runwright.unicode import to_utf8


class PutFile(NotebookRef):
    path: str
    content: str | None = Field(None, description="Text")
    base64: str | None = None


class GetFile(NotebookRef):
    path: str
    offset: int = Field(0, ge=0)


class ListFiles(NotebookRef):
    path: str = Field("", description="A folder")


class Sized(Acknowledged):
    size: int


class FilePage(Sized):
    content: str | None = OMIT_IF_NONE
    base64: str | None = OMIT_IF_NONE
    next_offset: int | None = None
    url: str | None = OMIT_IF_NONE


class Files(Acknowledged):
    files: list[FileInfo]
    truncated: bool


@toolset.tool(destructive=True, idempotent=True)
async def file_put(call: Call, arguments: PutFile) -> Sized:
    """Write a file in the notebook's working folder. Over HTTP, PUT or GET a large one
    at /notebooks/{sessionId}/files/{path} with your token."""
    given = (arguments.content, arguments.base64)
    if all(given) or given == (None, None):
        raise InvalidInput("Give exactly one of content and base64.")
    data = to_utf8(arguments.content or "") or _decoded(arguments.base64 or "")
    files = call.app.notebooks.files(call.user, arguments.session_id)
    return Sized(success=True, size=await files.write(arguments.path, data, len(data)))


@toolset.tool(read_only=True)
async def file_get(call: Call, arguments: GetFile) -> FilePage:
    """Read a notebook's file: text as content, a picture as itself, others as base64. Go on with
    nextOffset until null. Its url, with your token, downloads it whole."""
    settings, offset = call.app.settings, arguments.offset
    files = call.app.notebooks.files(call.user, arguments.session_id)
    room = settings.result_limit * 5 // 6
    length = room if offset else max(room, settings.result_image_limit)
    chunk = await files.read(arguments.path, offset, length)
    page = FilePage(success=True, size=chunk.size)
    if call.remote:
        page.url = f"{call.site}/notebooks/{arguments.session_id}/files/{quote(arguments.path)}"
    if len(chunk.data) == chunk.size and chunk.data.startswith(tuple(IMAGE_SIGNATURES.values())):
        attach_bundles(
            call, [dict.fromkeys(IMAGE_SIGNATURES, base64.b64encode(chunk.data).decode())]
        )
        if call.images:
            return page
    data = chunk.data[: room // 2]
    text = as_text(data) if chunk.is_text else None
    while text and len(to_json(text)) > room:
        text = text[: len(text) // 2]
    if text or (text == "" and not data):
        page.content, data = text, text.encode()
    else:
        data = chunk.data[: room // 4 * 3]
        page.base64 = base64.b64encode(data).decode()
    if offset + len(data) < chunk.size:
        page.next_offset = offset + len(data)
    return page


@toolset.tool(read_only=True)
async def file_list(call: Call, arguments: ListFiles) -> Files:
    """List a notebook's files, also in subfolders."""
    listing = await call.app.notebooks.files(call.user, arguments.session_id).list(arguments.path)
    files = listing.files
    while len(to_json(files)) > call.app.settings.result_limit * 5 // 6:
        files = files[: len(files) * 3 // 4]
    return Files(success=True, files=files, truncated=listing.truncated or files != listing.files)


def _decoded(text: str) -> bytes:
    """Decode base64, which may have line breaks, lack padding, or be a `data:` URL."""
    bare = "".join(text.rpartition(";base64,")[2].split()).rstrip("=")
    try:
        return base64.b64decode(bare + "=" * (-len(bare) % 4), b"-_", validate=True)
    except ValueError:
        raise InvalidInput("That is not valid base64. Give text as content instead.") from None
