"""Exports a notebook as one HTML file, which runs no script and fetches nothing."""

import base64
from collections import Counter
from functools import partial

from jinja2 import Environment, PackageLoader, StrictUndefined

from runwright.notebooks.html.blocks import SVG, attached_image, blocks, image_type
from runwright.notebooks.html.markup import Attachments, Formatter
from runwright.notebooks.model import Display, Document, NewCell
from runwright.settings.web import WebSettings

MOST_COPIES = 5
"""How often one attachment is embedded. With no limit, a short text could make the file huge."""


def write(settings: WebSettings, document: Document) -> str:
    formatter = Formatter(settings.web_format_limit)
    loader = PackageLoader("runwright.notebooks.html", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template("notebook.html").render(
        notebook=document,
        format=formatter,
        blocks=partial(blocks, formatter),
        embedded=_data_url,
        attachments=_attachments,
    )


def _attachments(cell: NewCell) -> Attachments:
    uses: Counter[str] = Counter()

    def address(name: str) -> str | None:
        uses[name] += 1
        shown = attached_image(cell.extras, name) if uses[name] <= MOST_COPIES else None
        return _data_url(shown) if shown else None

    return address


def _data_url(shown: Display) -> str:
    kind = image_type(shown)
    text = shown.data[str(kind)]
    return f"data:{kind};base64,{base64.b64encode(text.encode()).decode() if kind == SVG else text}"
