"""The only way in which untrusted text becomes HTML. All else is escaped by the templates."""

import html as entities
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product
from typing import Any
from urllib.parse import unquote

import nh3
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, html_block
from markdown_it.token import Token
from markupsafe import Markup, escape
from mdit_py_plugins.amsmath import amsmath_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.texmath import texmath_plugin

from runwright.notebooks.html import formulas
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
INLINE_TAG = re.compile(r"<(a|b|br|em|font|i|img|span|strong)[\s/>]", re.IGNORECASE)
ATTACHMENT = "attachment:"
# As nh3 writes them: each value is in double quotes, and has none inside.
CLEAN_IMAGE = re.compile(r'<img((?: [\w-]+="[^"]*")*)>')
CLEAN_ATTRIBUTE = re.compile(r' ([\w-]+)="([^"]*)"')
FORMULA_TOKENS = ("math_inline", "math_inline_double", "math_block", "math_block_eqno", "amsmath")
FORMULA_START = re.compile(r"\$|\\[(\[]|\\begin")
MOST_FORMULA_MARKS = 4000

Attachments = Callable[[str], str | None]
"""Gives the address of a cell's attachment, by its name."""


class Formatter:
    """Text past `limit` characters is shown as it is, and so is a short one that would swell."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._parsers = {kind: self._parser(*kind) for kind in product((True, False), repeat=2)}
        self._cleaner = nh3.Cleaner(
            tags=nh3.ALLOWED_TAGS - {"area", "map", "nav", "header", "footer"}
            | {"tfoot"}
            | formulas.TAGS,
            attributes=nh3.ALLOWED_ATTRIBUTES | formulas.ATTRIBUTES,
            # So that a keyboard can scroll them.
            set_tag_attribute_values={tag: {"tabindex": "0"} for tag in ("pre", "table")},
            attribute_filter=_safe_attribute,
            url_schemes={"http", "https", "mailto", "data", "attachment"},
            allowed_classes={"span": TOKEN_CLASSES},
        )
        # A live page is rendered again and again with the same texts.
        cached = lru_cache(CACHED_TEXTS)
        self._highlighted, self._rendered = cached(highlighted), cached(self._render)

    def code(self, text: str, language: str) -> Markup:
        """`language` is a name or a file's extension."""
        name = LEXERS.get(language.lower())
        return self._highlighted(text, name) if name and len(text) <= self._limit else escape(text)

    def markdown(
        self, text: str, with_html: bool = False, attachments: Attachments | None = None
    ) -> Markup:
        """Without `with_html`, tags stay text, as `List<String>` in a model's answer must."""
        html = self._rendered(text, with_html) if len(text) <= self._limit else None
        if html is None:
            return Markup("<pre><code>{}</code></pre>").format(text)
        return _with_images(html, attachments)

    def html(self, text: str) -> Markup | None:
        """None if it is too large."""
        html = self._clean(text, written=text) if len(text) <= self._limit else None
        return html and _with_images(html, None)

    def _render(self, text: str, with_html: bool) -> Markup | None:
        if _most_table_cells(text) * CHARACTERS_PER_TAG > self._limit:
            return None
        # Each mark that is never closed makes the parser read to the end.
        with_formulas = len(FORMULA_START.findall(text)) <= MOST_FORMULA_MARKS
        parser = self._parsers[with_html, with_formulas]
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

    def _parser(self, with_html: bool, with_formulas: bool) -> MarkdownIt:
        options = {"html": with_html, "highlight": lambda code, name, _: str(self.code(code, name))}
        parser = MarkdownIt("commonmark", options).enable(["table", "strikethrough"])
        parser.add_render_rule("image", _image)
        for tag in ("th", "td"):
            parser.add_render_rule(f"{tag}_open", _table_cell)
        parser.block.ruler.at(
            "html_block", _html_block, {"alt": ["paragraph", "reference", "blockquote"]}
        )
        if with_formulas:
            # Jupyter takes `$ x $` for a formula. Models write `\(x\)`, and many prices.
            dollars = {"allow_labels": False, "allow_digits": False, "double_inline": True}
            parser.use(dollarmath_plugin, allow_space=with_html, **dollars).use(amsmath_plugin)
            if not with_html:
                parser.use(texmath_plugin, "brackets")
            for name in FORMULA_TOKENS:
                parser.add_render_rule(name, _formula)
        return parser


def _html_block(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """As in Jupyter, the Markdown below a line such as `<img …>` is still Markdown."""
    is_inline = INLINE_TAG.match(state.src, state.bMarks[line] + state.tShift[line])
    return not is_inline and html_block(state, line, end, silent)


def _formula(_renderer: Any, tokens: Sequence[Token], index: int, *_rest: Any) -> str:
    token = tokens[index]
    html = str(formulas.typeset(token.content.strip(), is_block=token.type != "math_inline"))
    return f"<p>{html}</p>" if token.block else html


def _with_images(html: Markup, attachments: Attachments | None) -> Markup:
    """Gives each attachment its address. An image that has none is its description."""

    def image(found: re.Match[str]) -> str:
        values = {"alt": "", **dict(CLEAN_ATTRIBUTE.findall(found[1]))}
        if values.get("src", "").startswith(ATTACHMENT):
            name = unquote(entities.unescape(values["src"].removeprefix(ATTACHMENT)))
            values["src"] = str(escape(attachments(name) or "")) if attachments else ""
        if not values.get("src"):
            return str(escape(entities.unescape(values["alt"])))
        return "<img" + "".join(f' {name}="{value}"' for name, value in values.items()) + ">"

    return Markup(CLEAN_IMAGE.sub(image, str(html)))


def _most_table_cells(text: str) -> int:
    """The parser fills each short row of a table up to the width of its head."""
    total = width = 0
    for line in re.split(r"\r\n?|\n", text):
        is_rule = "-" in line and not line.strip("|-:> \t")
        width = max(width, line.count("|") if is_rule else 0) if line.strip(" \t") else 0
        total += width
    return total


def _is_embedded(address: str) -> bool:
    return address.startswith(ATTACHMENT) or bool(EMBEDDED_IMAGE.match(address))


def _safe_attribute(_tag: str, name: str, value: str) -> str | None:
    """An image may fetch nothing, not even from this server."""
    if name == "src":
        return value if _is_embedded(value) else None
    if name == "href":
        return value if LINK.match(value) and len(value) <= MAX_ADDRESS_LENGTH else None
    return value[:MAX_ATTRIBUTE_LENGTH]


def _image(renderer: Any, tokens: Sequence[Token], index: int, *rest: Any) -> str:
    """An image from elsewhere becomes a link to it."""
    address = str(tokens[index].attrGet("src"))
    if _is_embedded(address):
        return str(renderer.image(tokens, index, *rest))
    link = Markup('<a href="{}">Image: {}</a>')
    return str(link.format(address, tokens[index].content or address))


def _table_cell(_renderer: Any, tokens: Sequence[Token], index: int, *_rest: Any) -> str:
    """The page allows no `style` attribute, which is how the parser aligns a column."""
    side = str(tokens[index].attrGet("style") or "left").removeprefix("text-align:")
    return f'<{tokens[index].tag} align="{side}">'
