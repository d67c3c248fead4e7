"""Reads and writes Srcbook's `.src.md`, where a level-6 heading and a fence make a code cell.

We add two kinds of comment, which Srcbook ignores. `BREAK` separates two Markdown cells. A `QUOTED`
comment marks the block quote after it as one cell. That protects text that would otherwise be read
as a title or a filename, or would swallow the cells after it.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import get_args

from markdown_it import MarkdownIt
from markdown_it.token import Token

from runwright.errors import InvalidInput, LimitExceeded
from runwright.json_values import JsonObject
from runwright.notebooks.checks import check_cell_count, read_object
from runwright.notebooks.model import (
    DEPENDENCY_FILES,
    PACKAGE_JSON,
    REQUIREMENTS,
    CellType,
    Document,
    Language,
    NewCell,
    check_filename,
    language_of,
)
from runwright.settings.notebooks import DocumentSettings
from runwright.unicode import with_lf

MAX_NESTING = 60
CHUNK_CHARACTERS = 1 << 15

METADATA = re.compile(r"<!--\s*srcbook:(.*)-->", re.DOTALL)
BREAK = "<!-- runwright:break -->"
QUOTED: dict[str, CellType] = {
    "<!-- runwright:markdown -->": "markdown",
    "<!-- runwright:raw -->": "raw",
}
LINK = re.compile(r"\[[^\]\n]*\]\([^)\n]*\)")
ROOM_FOR_MARKUP = 4096

CellFileReader = Callable[[str], str]
"""Gives the text of a cell's file in a Srcbook's folder, by its filename."""


@dataclass(frozen=True)
class MarkdownBlock:
    """A top-level block of Markdown. `start` and `end` are offsets in the whole text."""

    kind: str
    """The markdown-it type of the block's first token.

    For a heading it is the tag, such as `h1`.
    """
    start: int
    end: int
    line: int
    text: str
    """The text of a heading or paragraph; the source of HTML or of fenced code."""


def _too_long(line: int) -> LimitExceeded:
    return LimitExceeded(
        f"Line {line}: this cell is too long. Split it, or raise RUNWRIGHT_SOURCE_LIMIT."
    )


def _top_level_blocks(text: str, longest: int) -> Iterator[MarkdownBlock]:
    """Find the top-level blocks of Markdown, a chunk at a time so that memory stays small.

    The lines of `text` must all end in LF. A block of more than `longest` characters is refused.
    """
    # Normalising would replace NUL, and only the block structure is needed.
    parser = MarkdownIt("commonmark", {"maxNesting": MAX_NESTING})
    parser.disable(["normalize", "inline", "text_join"])
    start, line, size = 0, 1, CHUNK_CHARACTERS
    while start < len(text):
        end = text.find("\n", start + size) + 1 or len(text)
        if end - start > size + longest:
            raise _too_long(line + text.count("\n", start, start + size))
        blocks = list(_parse_chunk(parser, text[start:end], start, line))
        # The last block may go on in the next chunk, which therefore starts with it.
        resume = blocks.pop().start if blocks and end < len(text) else end
        yield from blocks
        if resume == start and size >= longest:
            raise _too_long(line)
        size = min(2 * size, longest) if resume == start else CHUNK_CHARACTERS
        start, line = resume, line + text.count("\n", start, resume)


def _parse_chunk(parser: MarkdownIt, chunk: str, offset: int, line: int) -> Iterator[MarkdownBlock]:
    starts = list(accumulate((len(each) + 1 for each in chunk.split("\n")), initial=offset))
    in_quote = False
    for token, following in pairwise([*parser.parse(chunk), Token("end", "", 0)]):
        if token.map is None:
            continue
        first, last = token.map
        if token.level == 0:
            in_quote = token.type == "blockquote_open"
            inner = following if token.nesting == 1 and following.type == "inline" else token
            kind = token.tag if token.type == "heading_open" else token.type
            yield MarkdownBlock(kind, starts[first], starts[last], line + first, inner.content)
        elif token.level >= MAX_NESTING - 1 and not in_quote:
            # The parser skips what is nested deeper, and in a list that is the rest of the file.
            raise LimitExceeded(f"Line {line + first}: the list is too deep. Flatten it.")


def read(
    settings: DocumentSettings, text: str, read_file: CellFileReader | None = None
) -> Document:
    text = with_lf(text) + "\n"
    # Quoting can double a cell's length, and two fences can add as much again.
    longest = 3 * settings.source_limit + ROOM_FOR_MARKUP
    single: dict[str, MarkdownBlock] = {}
    cells: list[NewCell] = []
    done = 0
    blocks = _top_level_blocks(text, longest)
    for block in blocks:
        if block.start - done > settings.source_limit + ROOM_FOR_MARKUP:
            raise _too_long(text.count("\n", 0, done) + 1)
        if not _is_structure(block):
            continue
        cells += _markdown_cell(text[done : block.start])
        last = block
        if block.kind == "h6":
            last = next(blocks, block)
            cells.append(_code_cell(block, last, text, read_file))
        elif _comment(block) in QUOTED:
            last = next(blocks, block)
            cells.append(_quoted_cell(block, last, text))
        elif _comment(block) != BREAK:
            _record_once(
                single, "level-1 heading" if block.kind == "h1" else "metadata comment", block
            )
        check_cell_count(settings, len(cells))
        done = last.end
    cells += _markdown_cell(text[done:])
    comment = _required(single, "metadata comment", '<!-- srcbook:{"language":"typescript"} -->')
    language, metadata = _metadata(comment)
    title = _required(single, "level-1 heading", "# Title").text
    return Document(title=title, language=language, cells=cells, extras={"srcbook": metadata})


def write(document: Document, *, links: bool = False) -> str:
    """Write a document as `.src.md`. With `links`, write the README.md of a Srcbook's folder."""
    metadata = {"language": document.language} | document.extras.get("srcbook", {})
    as_json = json.dumps(metadata, separators=(",", ":"), ensure_ascii=False)
    # A closing `#` is no part of a heading, so a title that ends in one needs another.
    closing = " #" if document.title.endswith("#") else ""
    parts = ["<!-- srcbook:{} -->".format(as_json.replace("-->", "--\\u003e"))]
    parts.append(f"# {document.title}{closing}")
    after_prose = False
    for cell in document.cells:
        content = with_lf(cell.content)
        is_prose = cell.type == "markdown" and _stands_alone(_trimmed(content))
        if is_prose:
            parts += [BREAK] * after_prose + [_trimmed(content)]
        elif cell.filename:
            link = f"[{cell.filename}](./{path_in_folder(cell.filename)})"
            parts += [f"###### {cell.filename}", link if links else _fenced(cell.filename, content)]
        else:
            marker = next(marker for marker, kind in QUOTED.items() if kind == cell.type)
            quoted = (f"> {line}" if line else ">" for line in content.split("\n"))
            parts += [marker, "\n".join(quoted)]
        after_prose = is_prose
    return "\n\n".join(parts) + "\n"


def path_in_folder(filename: str) -> str:
    return filename if filename in DEPENDENCY_FILES else f"src/{filename}"


def _comment(block: MarkdownBlock) -> str:
    return block.text.strip() if block.kind == "html_block" else ""


def _is_structure(block: MarkdownBlock) -> bool:
    """Whether the block is the title, the metadata, a filename or one of our comments."""
    comment = _comment(block)
    is_ours = comment == BREAK or comment in QUOTED
    return block.kind in ("h1", "h6") or is_ours or bool(METADATA.fullmatch(comment))


def _trimmed(text: str) -> str:
    """Remove the blank lines at both ends."""
    first, last = len(text) - len(text.lstrip(" \t\n")), len(text.rstrip(" \t\n"))
    return text[text.rfind("\n", 0, first) + 1 : (text + "\n").find("\n", last)] if last else ""


def _markdown_cell(text: str) -> list[NewCell]:
    content = _trimmed(text)
    return [NewCell(type="markdown", content=content)] if content else []


def _code_cell(
    heading: MarkdownBlock, body: MarkdownBlock, text: str, file: CellFileReader | None
) -> NewCell:
    filename, where = heading.text, f"Line {heading.line}"
    try:
        check_filename(filename)
    except InvalidInput as error:
        raise InvalidInput(f"{where}: a level-6 heading names a code cell, and {error}") from None
    if body.kind == "fence":
        if body.text.count("\n") != text.count("\n", body.start, body.end) - 2:
            raise InvalidInput(f"{where}: the code of {filename} has no closing fence. Add one.")
        content = body.text.removesuffix("\n")
    elif body.kind == "paragraph_open" and LINK.fullmatch(body.text):
        if file is None:
            raise InvalidInput(
                f"{where}: {filename} is a link to a file. Open the Srcbook's folder by its path."
            )
        content = with_lf(file(filename))
    else:
        raise InvalidInput(f"{where}: put a fenced block with its code after {filename}.")
    return NewCell(type="code", content=content, filename=filename)


def _quoted_cell(marker: MarkdownBlock, quote: MarkdownBlock, text: str) -> NewCell:
    if quote.kind != "blockquote_open":
        raise InvalidInput(f"Line {marker.line}: put a block quote after {_comment(marker)}.")
    content = re.sub(r"(?m)^ *> ?", "", _trimmed(text[quote.start : quote.end]))
    return NewCell(type=QUOTED[_comment(marker)], content=content)


def _record_once(found: dict[str, MarkdownBlock], what: str, block: MarkdownBlock) -> None:
    if found.setdefault(what, block) is not block:
        raise InvalidInput(
            f"Line {block.line}: a .src.md notebook has one {what}, and that is on line "
            f"{found[what].line}. Change or remove this one."
        )


def _required(found: dict[str, MarkdownBlock], what: str, example: str) -> MarkdownBlock:
    if what not in found:
        raise InvalidInput(f"This is not a .src.md notebook: it has no {what}. Add `{example}`.")
    return found[what]


def _metadata(comment: MarkdownBlock) -> tuple[Language, JsonObject]:
    where = f"The metadata on line {comment.line}"
    metadata = read_object(METADATA.sub(r"\1", _comment(comment)), where)
    named = str(metadata.pop("language", "")).lower()
    for language in get_args(Language):
        if named == language:
            return language, metadata
    raise InvalidInput(f'{where} needs a "language": one of {", ".join(get_args(Language))}.')


def _stands_alone(markdown: str) -> bool:
    """Whether this text reads back as one Markdown cell, and leaves no block open at its end."""
    probe = f"{markdown}\n\n{BREAK}\n"
    try:
        *blocks, last = _top_level_blocks(probe, len(probe))
    except LimitExceeded:
        return False
    ends_there = last.start == len(markdown) + 2
    return bool(markdown) and ends_there and not any(map(_is_structure, blocks))


def _fenced(filename: str, code: str) -> str:
    longest = max(map(len, re.findall(r"`+", code)), default=0)
    fence = "`" * max(3, longest + 1)
    info = {PACKAGE_JSON: "json", REQUIREMENTS: "text"}.get(filename) or language_of(filename)
    return f"{fence}{info}\n{code}\n{fence}"
