"""A notebook as one HTML file, which runs no script and fetches nothing."""

import base64
from functools import partial

from jinja2 import Environment, PackageLoader, StrictUndefined

from runwright.notebooks.html.blocks import SVG, blocks, image_type
from runwright.notebooks.html.markup import Formatter
from runwright.notebooks.model import Display, Document
from runwright.settings import Settings


def write(settings: Settings, document: Document) -> str:
    formatter = Formatter(settings.web_format_limit)
    loader = PackageLoader("runwright.notebooks.html", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template("notebook.html").render(
        notebook=document, format=formatter, blocks=partial(blocks, formatter), embedded=_embedded
    )


def _embedded(shown: Display) -> str:
    kind = image_type(shown)
    text = shown.data[str(kind)]
    return f"data:{kind};base64,{base64.b64encode(text.encode()).decode() if kind == SVG else text}"
