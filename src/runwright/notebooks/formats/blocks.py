"""Finds the top-level blocks of Markdown, a stretch at a time so that memory stays small."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

from markdown_it import MarkdownIt
from markdown_it.token import Token

from runwright.errors import LimitExceeded

MAX_NESTING = 60
STRETCH = 1 << 15


@dataclass(frozen=True)
class Block:
    kind: str
    """markdown-it's type of its first token, or for a heading its tag."""
    start: int
    end: int
    """Offsets in the whole text."""
    line: int
    text: str
    """The text of a heading or paragraph; the source of HTML or of fenced code."""


def too_long(line: int) -> LimitExceeded:
    return LimitExceeded(
        f"Line {line}: this cell is too long. Split it, or raise RUNWRIGHT_SOURCE_LIMIT."
    )


def top_level_blocks(text: str, longest: int) -> Iterator[Block]:
    """`text` has only LF for line ends, and ends in one."""
    # Normalising would replace NUL, and only the block structure is needed.
    parser = MarkdownIt("commonmark", {"maxNesting": MAX_NESTING})
    parser.disable(["normalize", "inline", "text_join"])
    start, line, size = 0, 1, STRETCH
    while start < len(text):
        end = text.find("\n", start + size) + 1 or len(text)
        if end - start > size + longest:
            raise too_long(line + text.count("\n", start, start + size))
        blocks = list(_parse(parser, text[start:end], start, line))
        # The last block may go on in the next stretch, which therefore starts with it.
        resume = blocks.pop().start if blocks and end < len(text) else end
        yield from blocks
        if resume == start and size >= longest:
            raise too_long(line)
        size = min(2 * size, longest) if resume == start else STRETCH
        start, line = resume, line + text.count("\n", start, resume)


def _parse(parser: MarkdownIt, stretch: str, offset: int, line: int) -> Iterator[Block]:
    starts = list(accumulate((len(each) + 1 for each in stretch.split("\n")), initial=offset))
    in_quote = False
    for token, following in pairwise([*parser.parse(stretch), Token("end", "", 0)]):
        if token.map is None:
            continue
        first, last = token.map
        if token.level == 0:
            in_quote = token.type == "blockquote_open"
            inner = following if token.nesting == 1 and following.type == "inline" else token
            kind = token.tag if token.type == "heading_open" else token.type
            yield Block(kind, starts[first], starts[last], line + first, inner.content)
        elif token.level >= MAX_NESTING - 1 and not in_quote:
            # The parser skips what is nested deeper, and in a list that is the rest of the file.
            raise LimitExceeded(f"Line {line + first}: the list is too deep. Flatten it.")
