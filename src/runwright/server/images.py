"""Sends a cell's plots as image blocks."""

import binascii
from collections.abc import Iterable, Mapping
from typing import Any

from runwright.notebooks.model import CellOutput
from runwright.server.toolset import Call, Image

# A model's API refuses the whole conversation over one block that is not what it says.
SIGNATURES = {
    "image/png": b"\x89PNG\r\n\x1a\n",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
}


def attach_images(call: Call, output: CellOutput) -> CellOutput:
    """Gives the output, with a notice if some images were too large or too many to send."""
    return output.with_notice(attach(call, [shown.data for shown in output.displays]))


def attach(call: Call, bundles: Iterable[Mapping[str, Any]]) -> str | None:
    """Each bundle has base64 by MIME type. Gives a notice if valid images had to be left out."""
    settings = call.app.settings
    left_out = 0
    for image in filter(None, map(_image, bundles)):
        is_modest = len(image.data) * 3 // 4 <= settings.result_image_limit
        if is_modest and len(call.images) < settings.max_result_images:
            call.images.append(image)
        else:
            left_out += 1
    if not left_out:
        return None
    return (
        f"{left_out} image(s) were not sent: a result holds {settings.max_result_images} "
        f"of up to {settings.result_image_limit.human_readable()} each. Draw fewer or smaller ones."
    )


def _image(bundle: Mapping[str, Any]) -> Image | None:
    for mime_type, signature in SIGNATURES.items():
        data = "".join(bundle.get(mime_type, "").split())
        try:
            if binascii.a2b_base64(data, strict_mode=True).startswith(signature):
                return Image(data, mime_type)
        except ValueError:
            continue
    return None
