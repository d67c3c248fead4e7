"""Splits a cell's output into blocks for a template, in the order in which they were made."""

import base64
import contextlib
import itertools
import json
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from runwright.notebooks.model import CellOutput, Display
from runwright.notebooks.outputs import in_order
from runwright.notebooks.terminal import as_on_a_terminal
from runwright.sandbox.display_text import PLOTLY

if TYPE_CHECKING:
    from runwright.notebooks.html.markup import Formatter

SVG = "image/svg+xml"
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", SVG)
COLUMN_GAP = re.compile(r"\S(?:  |\t| [|│] ).*\n?")
VISIBLE = re.compile(r"<img [^<>]*src=|(^|>)\s*[^<\s]")
# This matches HTML that sanitizing would spoil. `T_` marks a pandas Styler's table.
ACTIVE = re.compile(r'<(script|iframe|svg|video|audio|button|input)\b|<table id="T_', re.IGNORECASE)


@dataclass(frozen=True)
class Block:
    kind: Literal["text", "stderr", "html", "image"]
    content: str
    """The text or HTML. For an image, its description."""
    number: int = 0
    """The block's index among the output's displays."""
    address: str = ""
    size: tuple[int, int] | None = None
    active: Literal["figure", "html"] | None = None
    """The kind of interactive version at `address`, which needs a frame that may run script."""

    @property
    def has_columns(self) -> bool:
        return self.kind == "text" and len(COLUMN_GAP.findall(self.content)) > 1


def image_type(shown: Display) -> str | None:
    return next((kind for kind in IMAGE_TYPES if kind in shown.data), None)


def blocks(formatter: "Formatter", output: CellOutput) -> Iterator[Block]:
    numbers = itertools.count()
    for part in in_order(output):
        if isinstance(part, Display):
            number = next(numbers)
            block = _rich(formatter, part, number)
            if block.kind != "image" and (source := active_source(part)):
                address = f"active/{number}?v={zlib.crc32(source.encode()):x}"
                kind: Literal["figure", "html"] = "figure" if PLOTLY in part.data else "html"
                block = replace(block, number=number, address=address, active=kind)
            yield block
        else:
            yield Block("text" if part[0] == "stdout" else "stderr", as_on_a_terminal(part[1]))


def active_source(shown: Display) -> str | None:
    """Give a Plotly figure's JSON, or HTML that works only with its scripts and styles."""
    if PLOTLY in shown.data:
        return json.dumps(shown.data[PLOTLY])
    html = str(shown.data.get("text/html", ""))
    return html if ACTIVE.search(html) else None


def attached_image(extras: dict[str, Any], name: str) -> Display | None:
    """Find an image attachment in a cell's `extras`. An SVG may be text or base64."""
    shown = Display(data=extras.get("attachments", {}).get(name, {}))
    if image_type(shown) == SVG and "<" not in shown.data[SVG]:
        with contextlib.suppress(ValueError):
            return Display(data={SVG: base64.b64decode(shown.data[SVG]).decode()})
    return shown if image_type(shown) else None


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
    if text := data.get("text/markdown") or data.get("text/latex"):
        return Block("html", formatter.markdown(text, with_html=True))
    if "application/json" in data:
        text = json.dumps(data["application/json"], indent=2, ensure_ascii=False)
        return Block("text", formatter.code(text, "json"))
    return Block("text", as_on_a_terminal(shown.text))


def _png_size(encoded: str) -> tuple[int, int] | None:
    """Read a PNG's width and height, so that the page doesn't jump as plots load."""
    try:
        signature, width, height = struct.unpack(">4s12xII", base64.b64decode(encoded[:32]))
    except (ValueError, struct.error):
        return None
    return (width, height) if signature == b"\x89PNG" else None
