"""A cell's output as a list of blocks, in the order in which they were made."""

import base64
import itertools
import json
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from runwright.notebooks.model import CellOutput, Display
from runwright.notebooks.outputs import in_order
from runwright.notebooks.terminal import as_on_a_terminal

if TYPE_CHECKING:
    from runwright.notebooks.html.markup import Formatter

SVG = "image/svg+xml"
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", SVG)
COLUMN_GAP = re.compile(r"\S(?:  |\t| [|│] ).*\n?")
VISIBLE = re.compile(r"<img [^<>]*src=|(^|>)\s*[^<\s]")


@dataclass(frozen=True)
class Block:
    kind: Literal["text", "stderr", "html", "image"]
    content: str
    """For an image, its description."""
    number: int = 0
    """For an image, its place among the displays."""
    address: str = ""
    size: tuple[int, int] | None = None

    @property
    def has_columns(self) -> bool:
        return self.kind == "text" and len(COLUMN_GAP.findall(self.content)) > 1


def image_type(shown: Display) -> str | None:
    return next((kind for kind in IMAGE_TYPES if kind in shown.data), None)


def blocks(formatter: "Formatter", output: CellOutput) -> Iterator[Block]:
    numbers = itertools.count()
    for part in in_order(output):
        if isinstance(part, Display):
            yield _rich(formatter, part, next(numbers))
        else:
            yield Block("text" if part[0] == "stdout" else "stderr", as_on_a_terminal(part[1]))


def verdict(output: CellOutput) -> str:
    if output.state != "finished":
        return output.state
    if output.timed_out or output.stopped:
        return "timed out" if output.timed_out else "stopped"
    return "ok" if output.success else "failed"


def _rich(formatter: "Formatter", shown: Display, number: int) -> Block:
    data = shown.data
    if kind := image_type(shown):
        # The checksum makes a browser load the image again when a new run has changed it.
        address = f"images/{number}?v={zlib.crc32(data[kind].encode()):x}"
        return Block(
            "image", shown.text[:200] or "An image", number, address, _png_size(data[kind])
        )
    html = formatter.html(data["text/html"]) if "text/html" in data else None
    if html and VISIBLE.search(html):
        return Block("html", html)
    if "text/markdown" in data:
        return Block("html", formatter.markdown(data["text/markdown"], with_html=True))
    if "application/json" in data:
        text = json.dumps(data["application/json"], indent=2, ensure_ascii=False)
        return Block("text", formatter.code(text, "json"))
    return Block("text", as_on_a_terminal(shown.text))


def _png_size(encoded: str) -> tuple[int, int] | None:
    """Known ahead, it keeps the page from jumping as plots load."""
    try:
        signature, width, height = struct.unpack(">4s12xII", base64.b64decode(encoded[:32]))
    except (ValueError, struct.error):
        return None
    return (width, height) if signature == b"\x89PNG" else None
