"""The only place where untrusted text becomes HTML. All else is escaped by the templates."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import nh3
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import STANDARD_TYPES

CACHED_TEXTS = 512
# An HTML parser's time grows with the square of the nesting, which the count of tags bounds.
MAX_TAGS = 10_000
# Some of Pygments's 600 lexers can be made to hang, so a text may choose only among these.
LEXERS = {
    **dict.fromkeys(("py", "python", "python3"), "python"),
    **dict.fromkeys(("ts", "cts", "mts", "tsx", "typescript"), "typescript"),
    **dict.fromkeys(("js", "cjs", "mjs", "jsx", "javascript"), "javascript"),
    **dict.fromkeys(("sh", "bash", "shell"), "bash"),
    **{name: name for name in ("json", "sql", "yaml", "toml", "diff", "go", "rust")},
}
TOKEN_PREFIX = "t-"
EMBEDDED_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp|svg\+xml)[;,]", re.IGNORECASE)
LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


class Formatter:
    """Text past `limit` characters is shown as it is."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._spans = HtmlFormatter(nowrap=True, classprefix=TOKEN_PREFIX)
        self._parsers = {with_html: self._parser(with_html) for with_html in (True, False)}
        self._cleaner = nh3.Cleaner(
            tags=nh3.ALLOWED_TAGS - {"area", "map", "nav", "header", "footer"} | {"tfoot"},
            attribute_filter=_safe_address,
            url_schemes={"http", "https", "mailto", "data"},
            allowed_classes={"span": {TOKEN_PREFIX + name for name in STANDARD_TYPES.values()}},
        )
        # A live page is rendered again and again with the same texts.
        cached = lru_cache(CACHED_TEXTS)
        self._highlighted, self._rendered = cached(self._highlight), cached(self._render)

    def code(self, text: str, language: str | None) -> Markup:
        """`language` is a name or a file's extension."""
        name = LEXERS.get((language or "").lower())
        return self._highlighted(text, name) if name and len(text) <= self._limit else escape(text)

    def markdown(self, text: str, with_html: bool = False) -> Markup:
        """Without `with_html`, tags stay text, as `List<String>` in a model's answer must."""
        html = self._rendered(text, with_html) if len(text) <= self._limit else None
        return Markup("<pre><code>{}</code></pre>").format(text) if html is None else html

    def html(self, text: str) -> Markup | None:
        """None if it is too large."""
        return self._clean(text) if len(text) <= self._limit else None

    def _highlight(self, text: str, lexer: str) -> Markup:
        html = highlight(text, _lexer(lexer), self._spans)
        # An edit starts from the text that is shown, so no line break may be added.
        return Markup(html if text.endswith(("\n", "\r")) else html.removesuffix("\n"))

    def _render(self, text: str, with_html: bool) -> Markup | None:
        return self._clean(self._parsers[with_html].render(text), written=text if with_html else "")

    def _clean(self, html: str, written: str | None = None) -> Markup | None:
        """`written` is the part whose tags the author chose, if not all of it."""
        if (html if written is None else written).count("<") > MAX_TAGS:
            return None
        return Markup(self._cleaner.clean(html))

    def _parser(self, with_html: bool) -> MarkdownIt:
        options = {"html": with_html, "highlight": lambda code, name, _: str(self.code(code, name))}
        parser = MarkdownIt("commonmark", options).enable(["table", "strikethrough"])
        parser.add_render_rule("image", _image)
        for tag in ("th", "td"):
            parser.add_render_rule(f"{tag}_open", _table_cell)
        return parser


@lru_cache
def _lexer(name: str) -> Lexer:
    return get_lexer_by_name(name, stripnl=False)


def _safe_address(_tag: str, attribute: str, value: str) -> str | None:
    """An image may fetch nothing, not even from this server."""
    allowed = {"src": EMBEDDED_IMAGE, "href": LINK}.get(attribute)
    return value if allowed is None or allowed.match(value) else None


def _image(renderer: Any, tokens: Sequence[Token], index: int, *rest: Any) -> str:
    """An image from elsewhere becomes a link to it."""
    address = str(tokens[index].attrGet("src"))
    if EMBEDDED_IMAGE.match(address):
        return str(renderer.image(tokens, index, *rest))
    return str(
        Markup('<a href="{}">Image: {}</a>').format(address, tokens[index].content or address)
    )


def _table_cell(_renderer: Any, tokens: Sequence[Token], index: int, *_rest: Any) -> str:
    """The page allows no `style` attribute, which is how the parser aligns a column."""
    side = str(tokens[index].attrGet("style") or "left").removeprefix("text-align:")
    return f'<{tokens[index].tag} align="{side}">'
