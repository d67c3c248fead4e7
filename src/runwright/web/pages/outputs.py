"""What a cell shows that is not part of the notebook's HTML: images, long text and active HTML."""

import base64
from pathlib import Path

from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response

from runwright.errors import NotFound
from runwright.notebooks.html.blocks import SVG, active_source, attached_image, image_type
from runwright.notebooks.model import CellOutput, Display
from runwright.notebooks.outputs import readable
from runwright.sandbox.display_text import PLOTLY
from runwright.web.pages.cells import CELL, cell_ids
from runwright.web.site import Routes, Visit
from runwright.web.views.wording import in_cell_words

# Opened in a tab of its own, an SVG is a document. This gives it no script and no origin.
IMAGE_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
FRAME_HEADERS = {
    "Content-Security-Policy": (
        "sandbox allow-scripts; default-src 'none'; style-src 'unsafe-inline'; "
        "script-src 'unsafe-inline' 'unsafe-eval' blob:; "
        "img-src data: blob:; media-src data: blob:; font-src data:; "
        "form-action 'none'; base-uri 'none'; frame-ancestors 'self'"
    ),
    # These two cover what the policy doesn't: WebRTC, and looking up a link's host.
    "Connection-Allowlist": "()",
    "X-DNS-Prefetch-Control": "off",
}


async def whole(visit: Visit) -> Response:
    output = readable(await _output(visit))
    texts = [output.stdout, *(shown.text for shown in output.displays)]
    return PlainTextResponse("\n".join(filter(None, [*texts, in_cell_words(output.stderr)])))


async def image(visit: Visit) -> Response:
    return _image(await _display(visit))


async def attachment(visit: Visit) -> Response:
    extras = await visit.app.notebooks.cell_extras(*cell_ids(visit))
    return _image(attached_image(extras, visit["path"]))


async def active(visit: Visit) -> Response:
    """Return active HTML or a Plotly figure as JSON, for the page's script to put in a frame."""
    shown = await _display(visit)
    if shown is None or (source := active_source(shown)) is None:
        raise NotFound("The cell has run again since, and no longer has this output.")
    return JSONResponse({"figure" if PLOTLY in shown.data else "html": source})


async def frame(visit: Visit) -> Response:
    """Serve the sandboxed frame. It is empty until its parent fills it, so a link runs nothing."""
    return FileResponse(Path(__file__).parents[1] / "static/frame.html", headers=FRAME_HEADERS)


async def _output(visit: Visit) -> CellOutput:
    return await visit.app.notebooks.stored_output(*cell_ids(visit)) or CellOutput()


async def _display(visit: Visit) -> Display | None:
    displays, number = (await _output(visit)).displays, int(visit["number"])
    return displays[number] if number < len(displays) else None


def _image(shown: Display | None) -> Response:
    if shown is None or not (kind := image_type(shown)):
        raise NotFound("The cell has no such image.")
    text = shown.data[kind]
    try:
        content = text.encode() if kind == SVG else base64.b64decode(text)
    except ValueError:
        raise NotFound("The cell has an image that is not valid base64.") from None
    return Response(content, headers={"Content-Security-Policy": IMAGE_POLICY}, media_type=kind)


routes: Routes = {
    f"GET {CELL}/output": whole,
    f"GET {CELL}/images/{{number:int}}": image,
    f"GET {CELL}/attachments/{{path:path}}": attachment,
    f"GET {CELL}/active/{{number:int}}": active,
}
public_routes: Routes = {"GET /frame": frame}
