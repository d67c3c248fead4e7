"""Code as HTML with a class on each token."""

import time
from functools import lru_cache

import pygments
from markupsafe import Markup, escape
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import STANDARD_TYPES

# Some of Pygments's hundreds of lexers can hang in one pattern, so a text chooses among these.
LEXERS = {
    **dict.fromkeys(("py", "python", "python3"), "python"),
    **dict.fromkeys(("ts", "cts", "mts", "tsx", "typescript"), "typescript"),
    **dict.fromkeys(("js", "cjs", "mjs", "jsx", "javascript"), "javascript"),
    **dict.fromkeys(("sh", "bash", "shell"), "bash"),
    **{name: name for name in ("json", "sql", "yaml", "toml", "diff", "go", "rust")},
}
# Even these take quadratic time on some text, such as a string that never ends.
BASE_SECONDS, SECONDS_PER_CHARACTER = 0.2, 10e-6
PREFIX = "t-"
TOKEN_CLASSES = {PREFIX + name for name in STANDARD_TYPES.values()}

_SPANS = HtmlFormatter(nowrap=True, classprefix=PREFIX)


def highlighted(text: str, lexer_name: str) -> Markup:
    """An edit starts from what is shown, so it is exactly `text`, if need be without colours."""
    lexer, tokens = _lexer(lexer_name), []
    deadline = time.thread_time() + BASE_SECONDS + SECONDS_PER_CHARACTER * len(text)
    # A browser reads line breaks this way too. Lexers need one at the end.
    lines = text.replace("\r\n", "\n").replace("\r", "\n") + "\n"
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
