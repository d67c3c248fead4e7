"""Turns untrusted Markdown, HTML, LaTeX and code into safe HTML.

Templates escape all other text.
"""

import html as entities
import posixpath
import re
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product
from typing import Any
from urllib.parse import quote, unquote

import nh3
import pygments
from latex2mathml.converter import convert
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, html_block
from markdown_it.token import Token
from markupsafe import Markup, escape
from mdit_py_plugins.amsmath import amsmath_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.texmath import texmath_plugin
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import STANDARD_TYPES

from runwright.unicode import with_lf, without_surrogates

CACHED_TEXTS = 256
CHARACTERS_PER_TAG = 10
"""A text may have one tag, or one cell of a table, for this many characters of the limit."""
MAX_GROWTH = 20
MAX_ADDRESS_LENGTH, MAX_ATTRIBUTE_LENGTH = 2000, 200
EMBEDDED_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp|svg\+xml)[;,]", re.IGNORECASE)
LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
# The HTML parser copies each of these tags, if it is left open, into every later paragraph.
CARRIED_TAG = re.compile(r"<(b|big|code|em|font|i|s|small|strike|strong|tt|u)[\s/]", re.IGNORECASE)
INLINE_TAG = re.compile(r"<(a|b|br|em|font|i|img|span|strong)[\s/>]", re.IGNORECASE)
ATTACHMENT = "attachment:"
LOCAL = "local:"
"""Marks a path in the notebook's folder, or a place on its page. No browser follows it as it is."""
ANCHOR = "anchor-"
"""The start of each id that a text gives, so that none is an id of the page."""
# These match nh3's output, where each value is in double quotes and contains none.
CLEAN_TAG = re.compile(r'<(img|a)((?: [\w-]+="[^"]*")*)>')
CLEAN_ATTRIBUTE = re.compile(r' ([\w-]+)="([^"]*)"')
FORMULA_TOKENS = ("math_inline", "math_inline_double", "math_block", "math_block_eqno", "amsmath")
FORMULA_START = re.compile(r"\$|\\[(\[]|\\begin")
MOST_FORMULA_MARKS = 4000

Attachments = Callable[[str], str | None]
"""Gives the address of a cell's attachment, by its name."""

MAX_FORMULA_LENGTH = 5000
MATH_TAGS = {
    *("math", "mrow", "mi", "mn", "mo", "mtext", "mspace", "mstyle", "mpadded", "mphantom"),
    *("mfrac", "msqrt", "mroot", "msub", "msup", "msubsup", "munder", "mover", "munderover"),
    *("menclose", "mtable", "mtr", "mtd"),
}
MATH_ATTRIBUTES = {
    "math": {"display"},
    "mi": {"mathvariant"},
    "mo": {"stretchy", "fence", "form", "lspace", "rspace", "minsize", "maxsize", "movablelimits"},
    "mspace": {"width"},
    "mstyle": {"displaystyle", "scriptlevel", "mathcolor"},
    "mfrac": {"linethickness"},
    "mover": {"accent"},
    "mtable": {"displaystyle"},
    "mtd": {"columnalign"},
    "menclose": {"notation"},
}
# A few lines of macros can expand without end.
MACRO_DEFINITION = re.compile(r"\\(newcommand|newenvironment|def)(?![A-Za-z])")
# The converter knows these environments only as `align*`.
ALIGNED = re.compile(r"(\\(?:begin|end))\{(?:aligned|eqnarray\*?)\}")

# The converter doesn't escape what is in `\text`.
_math_cleaner = nh3.Cleaner(tags=MATH_TAGS, attributes=MATH_ATTRIBUTES)

# The only lexers that a text can choose. Some of Pygments's others can hang in one pattern.
LEXERS = {
    **dict.fromkeys(("py", "python", "python3"), "python"),
    **dict.fromkeys(("ts", "cts", "mts", "tsx", "typescript"), "typescript"),
    **dict.fromkeys(("js", "cjs", "mjs", "jsx", "javascript"), "javascript"),
    **dict.fromkeys(("sh", "bash", "shell"), "bash"),
    **{name: name for name in ("json", "sql", "yaml", "toml", "diff", "go", "rust")},
}
# Even these take quadratic time on some text, such as a string that never ends.
BASE_SECONDS, SECONDS_PER_CHARACTER = 0.2, 10e-6
TOKEN_PREFIX = "t-"
TOKEN_CLASSES = {TOKEN_PREFIX + name for name in STANDARD_TYPES.values()}

_SPANS = HtmlFormatter(nowrap=True, classprefix=TOKEN_PREFIX)


class Formatter:
    """Formats text as safe HTML.

    Text stays plain if it has more than `limit` characters, or if formatting would make it huge.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._parsers = {kind: self._parser(*kind) for kind in product((True, False), repeat=2)}
        self._cleaner = nh3.Cleaner(
            tags=nh3.ALLOWED_TAGS - {"area", "map", "nav", "header", "footer"}
            | {"tfoot"}
            | MATH_TAGS,
            attributes=nh3.ALLOWED_ATTRIBUTES | MATH_ATTRIBUTES | {"a": {"href", "id", "name"}},
            # This lets a keyboard scroll wide code and tables.
            set_tag_attribute_values={tag: {"tabindex": "0"} for tag in ("pre", "table")},
            attribute_filter=_safe_attribute,
            url_schemes={"http", "https", "mailto", "data", "attachment"},
            allowed_classes={"span": TOKEN_CLASSES},
        )
        # A live page is rendered again and again with the same texts.
        cached = lru_cache(CACHED_TEXTS)
        self._highlighted, self._rendered = cached(_highlight), cached(self._render)

    def code(self, text: str, language: str) -> Markup:
        """Highlight code. `language` is a name or a file's extension."""
        name = LEXERS.get(language.lower())
        return self._highlighted(text, name) if name and len(text) <= self._limit else escape(text)

    def markdown(
        self,
        text: str,
        with_html: bool = False,
        attachments: Attachments | None = None,
        folder: str | None = None,
    ) -> Markup:
        """Render Markdown. Without `with_html`, tags such as `List<String>` stay text.

        `folder` is the address of the notebook's files. Without it, no link leads to them.
        """
        html = self._rendered(text, with_html) if len(text) <= self._limit else None
        if html is None:
            return Markup("<pre><code>{}</code></pre>").format(text)
        return _with_addresses(html, attachments, folder)

    def html(self, text: str) -> Markup | None:
        """Sanitize HTML. Gives None if it is too large."""
        html = self._clean(text, written=text) if len(text) <= self._limit else None
        return html and _with_addresses(html, None, None)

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
        """Sanitize HTML, or give None if that would be too slow or the result too large.

        `written` is the part whose tags the author chose. Parsing takes quadratic time in those.
        """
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
    """Parse an HTML block. As in Jupyter, an inline tag such as `<img>` doesn't start one."""
    is_inline = INLINE_TAG.match(state.src, state.bMarks[line] + state.tShift[line])
    return not is_inline and html_block(state, line, end, silent)


def _formula(_renderer: Any, tokens: Sequence[Token], index: int, *_rest: Any) -> str:
    token = tokens[index]
    html = str(_typeset(token.content.strip(), is_block=token.type != "math_inline"))
    return f"<p>{html}</p>" if token.block else html


def _with_addresses(html: Markup, attachments: Attachments | None, folder: str | None) -> Markup:
    """Fill in the addresses of attachments and files. An image that has none becomes its text."""

    def fill(found: re.Match[str]) -> str:
        tag, values = found[1], dict(CLEAN_ATTRIBUTE.findall(found[2]))
        name = "src" if tag == "img" else "href"
        address, text = entities.unescape(values.pop(name, "")), values.get("alt", "")
        if address.startswith(ATTACHMENT):
            address = (attachments and attachments(unquote(address[len(ATTACHMENT) :]))) or ""
        elif address.startswith(LOCAL):
            path = address.removeprefix(LOCAL)
            text = f"Image: {text or path}"
            address = _local_address(path, folder, is_image=tag == "img") if folder else ""
        if tag == "img":
            if not address:
                return str(escape(entities.unescape(text)))
            values = {"alt": ""} | values
        values |= {name: str(escape(address))} if address else {}
        return f"<{tag}" + "".join(f' {name}="{value}"' for name, value in values.items()) + ">"

    return Markup(CLEAN_TAG.sub(fill, str(html)))


def _local_address(written: str, folder: str, *, is_image: bool) -> str:
    """Give the address of a file or a place on the page. A path that leaves the folder has none."""
    if written.startswith("#"):
        return "" if is_image else f"#{ANCHOR}{written[1:]}"
    path = posixpath.normpath(unquote(re.split("[?#]", written)[0]))
    if path.partition("/")[0] in ("", ".", ".."):
        return ""
    return f"{folder}/{quote(path)}{'?image' if is_image else ''}"


def _most_table_cells(text: str) -> int:
    """Estimate the cells in a text's tables. The parser pads short rows to the header's width."""
    total = width = 0
    for line in re.split(r"\r\n?|\n", text):
        is_rule = "-" in line and not line.strip("|-:> \t")
        width = max(width, line.count("|") if is_rule else 0) if line.strip(" \t") else 0
        total += width
    return total


def _is_embedded(address: str) -> bool:
    return address.startswith(ATTACHMENT) or bool(EMBEDDED_IMAGE.match(address))


def _is_local(address: str) -> bool:
    return len(address) <= MAX_ADDRESS_LENGTH and bool(re.match(r"#|[^:/]+(/|$)", address))


def _safe_attribute(_tag: str, name: str, value: str) -> str | None:
    """Filter an attribute, so that an image can fetch nothing but a file of its notebook."""
    if name in ("src", "href") and _is_local(value):
        return LOCAL + value
    if name in ("id", "name"):
        value = ANCHOR + value
    if name == "src":
        return value if _is_embedded(value) else None
    if name == "href":
        return value if LINK.match(value) and len(value) <= MAX_ADDRESS_LENGTH else None
    return value[:MAX_ATTRIBUTE_LENGTH]


def _image(renderer: Any, tokens: Sequence[Token], index: int, *rest: Any) -> str:
    """Render an embedded or local image as itself, and any other image as a link."""
    address = str(tokens[index].attrGet("src"))
    if _is_embedded(address) or _is_local(address):
        return str(renderer.image(tokens, index, *rest))
    link = Markup('<a href="{}">Image: {}</a>')
    return str(link.format(address, tokens[index].content or address))


def _table_cell(_renderer: Any, tokens: Sequence[Token], index: int, *_rest: Any) -> str:
    """Open a table cell with `align`, since the page forbids the parser's `style` attribute."""
    side = str(tokens[index].attrGet("style") or "left").removeprefix("text-align:")
    return f'<{tokens[index].tag} align="{side}">'


def _typeset(latex: str, *, is_block: bool) -> Markup:
    """Convert LaTeX to MathML, which needs no script. Show the source if that fails."""
    source = Markup("<code>{}</code>").format(latex)
    if len(latex) > MAX_FORMULA_LENGTH or MACRO_DEFINITION.search(latex):
        return source
    try:
        mathml = convert(
            ALIGNED.sub(r"\1{align*}", latex), display="block" if is_block else "inline"
        )
    except Exception:  # Its errors have no common base, and some are Python's own.
        return source
    return Markup(_math_cleaner.clean(mathml))


def _highlight(text: str, lexer_name: str) -> Markup:
    """Give code as HTML with a class on each token, or without colours if lexing is slow.

    The page's editor starts from this HTML, so its text must be exactly `text`.
    """
    lexer, tokens = _lexer(lexer_name), []
    deadline = time.thread_time() + BASE_SECONDS + SECONDS_PER_CHARACTER * len(text)
    # A browser reads line breaks this way too. Lexers need one at the end.
    lines = with_lf(text) + "\n"
    for token in lexer.get_tokens(lines):
        if time.thread_time() > deadline:
            break
        tokens.append(token)
    if "".join(value for _, value in tokens) != lines:
        return escape(text)
    return Markup(pygments.format(tokens, _SPANS).removesuffix("\n"))


@lru_cache
def _lexer(name: str) -> Lexer:
    return get_lexer_by_name(name, stripnl=False)
