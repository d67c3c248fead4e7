"""The only way in which untrusted text becomes HTML. All else is escaped by the templates."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import nh3
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape

from runwright.notebooks.html.highlighting import LEXERS, TOKEN_CLASSES, highlighted
from runwright.unicode import without_surrogates

CACHED_TEXTS = 256
CHARACTERS_PER_TAG = 10
"""A text may have one tag, or one cell of a table, for this many characters of the limit."""
MAX_GROWTH = 20
MAX_ADDRESS_LENGTH, MAX_ATTRIBUTE_LENGTH = 2000, 200
EMBEDDED_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp|svg\+xml)[;,]", re.IGNORECASE)
LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
# Left open, each of these is copied into every later paragraph.
CARRIED_TAG = re.compile(r"<(b|big|code|em|font|i|s|small|strike|strong|tt|u)[\s/]", re.IGNORECASE)


class Formatter:
    """Text past `limit` characters is shown as it is, and so is a short one that would swell."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._parsers = {with_html: self._parser(with_html) for with_html in (True, False)}
        self._cleaner = nh3.Cleaner(
            tags=nh3.ALLOWED_TAGS - {"area", "map", "nav", "header", "footer"} | {"tfoot"},
            attribute_filter=_safe_attribute,
            url_schemes={"http", "https", "mailto", "data"},
            allowed_classes={"span": TOKEN_CLASSES},
        )
        # A live page is rendered again and again with the same texts.
        cached = lru_cache(CACHED_TEXTS)
        self._highlighted, self._rendered = cached(highlighted), cached(self._render)

    def code(self, text: str, language: str) -> Markup:
        """`language` is a name or a file's extension."""
        name = LEXERS.get(language.lower())
        return self._highlighted(text, name) if name and len(text) <= self._limit else escape(text)

    def markdown(self, text: str, with_html: bool = False) -> Markup:
        """Without `with_html`, tags stay text, as `List<String>` in a model's answer must."""
        html = self._rendered(text, with_html) if len(text) <= self._limit else None
        return Markup("<pre><code>{}</code></pre>").format(text) if html is None else html

    def html(self, text: str) -> Markup | None:
        """None if it is too large."""
        return self._clean(text, written=text) if len(text) <= self._limit else None

    def _render(self, text: str, with_html: bool) -> Markup | None:
        if _most_table_cells(text) * CHARACTERS_PER_TAG > self._limit:
            return None
        parser = self._parsers[with_html]
        tokens = parser.parse(text)
        # One long reference can be used many times.
        inline = (child for token in tokens for child in token.children or ())
        if sum(len(str(value)) for each in inline for value in each.attrs.values()) > self._limit:
            return None
        html = parser.renderer.render(tokens, parser.options, {})
        return self._clean(html, written=text if with_html else "")

    def _clean(self, html: str, written: str) -> Markup | None:
        """`written` is the part whose tags the author chose. Parsing is quadratic in those."""
        copies = len(CARRIED_TAG.findall(written)) * html.count("<")
        if max(written.count("<") * CHARACTERS_PER_TAG, copies) > self._limit:
            return None
        clean = self._cleaner.clean(without_surrogates(html))
        return Markup(clean) if len(clean) <= MAX_GROWTH * self._limit else None

    def _parser(self, with_html: bool) -> MarkdownIt:
        options = {"html": with_html, "highlight": lambda code, name, _: str(self.code(code, name))}
        parser = MarkdownIt("commonmark", options).enable(["table", "strikethrough"])
        parser.add_render_rule("image", _image)
        for tag in ("th", "td"):
            parser.add_render_rule(f"{tag}_open", _table_cell)
        return parser


def _most_table_cells(text: str) -> int:
    """The parser fills each short row of a table up to the width of its head."""
    total = width = 0
    for line in re.split(r"\r\n?|\n", text):
        is_rule = "-" in line and not line.strip("|-:> \t")
        width = max(width, line.count("|") if is_rule else 0) if line.strip(" \t") else 0
        total += width
    return total


def _safe_attribute(_tag: str, name: str, value: str) -> str | None:
    """An image may fetch nothing, not even from this server."""
    if name == "src":
        return value if EMBEDDED_IMAGE.match(value) else None
    if name == "href":
        return value if LINK.match(value) and len(value) <= MAX_ADDRESS_LENGTH else None
    return value[:MAX_ATTRIBUTE_LENGTH]


def _image(renderer: Any, tokens: Sequence[Token], index: int, *rest: Any) -> str:
    """An image from elsewhere becomes a link to it."""
    address = str(tokens[index].attrGet("src"))
    if EMBEDDED_IMAGE.match(address):
        return str(renderer.image(tokens, index, *rest))
    link = Markup('<a href="{}">Image: {}</a>')
    return str(link.format(address, tokens[index].content or address))


def _table_cell(_renderer: Any, tokens: Sequence[Token], index: int, *_rest: Any) -> str:
    """The page allows no `style` attribute, which is how the parser aligns a column."""
    side = str(tokens[index].attrGet("style") or "left").removeprefix("text-align:")
    return f'<{tokens[index].tag} align="{side}">'
