"""Makes a MIME bundle fit to leave the sandbox: JSON, and of modest size."""

from __future__ import annotations

import base64
import io
from contextlib import suppress
from typing import Any

from ..tracebacks import shorten

RASTER_TYPES = ("image/png", "image/jpeg")
# Models scale larger pictures down anyway, and clients refuse very large ones.
LONGEST_SIDE = 1568
IMAGE_BYTES = 700_000


def fit(bundle: dict[str, Any], limit: int) -> dict[str, Any]:
    fitted: dict[str, Any] = {}
    for kind, value in bundle.items():
        if kind in RASTER_TYPES:
            value = _modest(base64.b64decode(value) if isinstance(value, str) else value)
            kind = "image/jpeg" if value.startswith(b"\xff\xd8") else kind
        if isinstance(value, bytes):
            value = base64.b64encode(value).decode()
        if kind == "text/plain":
            fitted[kind] = shorten(str(value), limit)
        elif len(str(value)) <= limit:
            fitted[kind] = value
    return fitted


def _modest(data: bytes) -> bytes:
    with suppress(ImportError, OSError):  # Pillow comes with matplotlib.
        from PIL import Image

        image = Image.open(io.BytesIO(data))
        if max(image.size) <= LONGEST_SIDE and len(data) <= IMAGE_BYTES:
            return data
        side = LONGEST_SIDE
        while True:
            image.thumbnail((side, side))
            for form, picture in (("PNG", image), ("JPEG", image.convert("RGB"))):
                file = io.BytesIO()
                picture.save(file, form)
                if file.tell() <= IMAGE_BYTES:
                    return file.getvalue()
            side = side * 3 // 4
    return data
