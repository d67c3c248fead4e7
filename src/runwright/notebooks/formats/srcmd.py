"""Srcbook's `.src.md`: Markdown in which a level-6 heading and a fenced block make a code cell.

Two comments of our own keep what that can't say, and Srcbook reads past them. `BREAK` stands
between two Markdown cells. A `QUOTED` comment marks the block quote after it as one cell, for text
that would otherwise be read as a title or a filename, or would swallow the cells after it.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, get_args

from markdown_it import MarkdownIt
from markdown_it.token import Token

from runwright.errors import InvalidInput, LimitExceeded
from runwright.notebooks.filenames import PACKAGE_JSON, REQUIREMENTS, check_filename, language_of
from runwright.notebooks.formats.loose_json import read_object
from runwright.notebooks.model import CellType, Document, Language, NewCell

METADATA = re.compile(r"<!--\s*srcbook:(.*)-->", re.DOTALL)
BREAK = "<!-- runwright:break -->"
QUOTED: dict[str, CellType] = {
    "<!-- runwright:markdown -->": "markdown",
    "<!-- runwright:raw -->": "raw",
}
LINK = re.compile(r"\[[^\]\n]*\]\([^)\n]*\)")
LINE_END = re.compile(r"\r\n?|\n")
MAX_NESTING = 60

FileReader = Callable[[str], str]
"""Gives the text of a cell's file in a Srcbook's folder, by its filename."""


@dataclass(frozen=True)
class Block:
    """A top-level Markdown block, and the lines from `start` up to `end` that it covers."""

    token: Token
    start: int
    end: int
    text: str
    """The text of a heading or paragraph; the source of HTML or of fenced code."""

    @property
    def comment(self) -> str:
        return self.text.strip() if self.token.type == "html_block" else ""

    @property
    def is_structure(self) -> bool:
        ours = self.comment == BREAK or self.comment in QUOTED
        return self.token.tag in ("h1", "h6") or ours or bool(METADATA.fullmatch(self.comment))


def read(text: str, read_file: FileReader | None = None) -> Document:
    lines = LINE_END.split(text)
    titles: list[Block] = []
    comments: list[Block] = []
    cells: list[NewCell] = []
    done = 0
    blocks = iter(_blocks(lines))
    for block in blocks:
        if not block.is_structure:
            continue
        cells += _prose(lines[done : block.start])
        last = block
        if block.token.tag == "h1":
            titles.append(block)
        elif block.token.tag == "h6":
            last = next(blocks, block)
            cells.append(_code_cell(block, last, read_file))
        elif block.comment in QUOTED:
            last = next(blocks, block)
            cells.append(_quoted_cell(block, last, lines))
        elif block.comment != BREAK:
            comments.append(block)
        done = last.end
    cells += _prose(lines[done:])
    comment = _only(comments, "metadata comment", '<!-- srcbook:{"language":"typescript"} -->')
    language, metadata = _metadata(comment)
    title = _only(titles, "level-1 heading", "# Title").text
    return Document(title=title, language=language, cells=cells, extras={"srcbook": metadata})


def write(document: Document, *, links: bool = False) -> str:
    """With `links`, this is the README.md of a Srcbook's folder."""
    metadata = {"language": document.language} | document.extras.get("srcbook", {})
    as_json = json.dumps(metadata, separators=(",", ":"), ensure_ascii=False)
    # A closing `#` is no part of a heading, so a title that ends in one needs another.
    closing = " #" if document.title.endswith("#") else ""
    parts = ["<!-- srcbook:{} -->".format(as_json.replace("-->", "--\\u003e"))]
    parts.append(f"# {document.title}{closing}")
    after_prose = False
    for cell in document.cells:
        lines = LINE_END.split(cell.content)
        is_prose = cell.type == "markdown" and _stands_alone(_trimmed(lines))
        if is_prose:
            parts += [BREAK] * after_prose + ["\n".join(_trimmed(lines))]
        elif cell.filename:
            link = f"[{cell.filename}](./{path_in_folder(cell.filename)})"
            parts += [f"###### {cell.filename}", link if links else _fenced(cell.filename, lines)]
        else:
            marker = next(marker for marker, kind in QUOTED.items() if kind == cell.type)
            parts += [marker, "\n".join(f"> {line}" if line else ">" for line in lines)]
        after_prose = is_prose
    return "\n\n".join(parts) + "\n"


def path_in_folder(filename: str) -> str:
    return filename if filename in (PACKAGE_JSON, REQUIREMENTS) else f"src/{filename}"


def _blocks(lines: list[str]) -> Iterator[Block]:
    # Normalising would replace NUL, and only the block structure is needed.
    parser = MarkdownIt("commonmark", {"maxNesting": MAX_NESTING})
    tokens = parser.disable(["normalize", "inline", "text_join"]).parse("\n".join(lines) + "\n")
    in_quote = False
    for token, following in pairwise([*tokens, Token("end", "", 0)]):
        if token.level == 0 and token.map:
            in_quote = token.type == "blockquote_open"
            inner = following if token.nesting == 1 and following.type == "inline" else token
            yield Block(token, token.map[0], token.map[1], inner.content)
        elif token.level >= MAX_NESTING - 1 and token.map and not in_quote:
            # The parser skips what is nested deeper, and in a list that is the rest of the file.
            raise LimitExceeded(f"Line {token.map[0] + 1}: the list is too deep. Flatten it.")


def _trimmed(lines: list[str]) -> list[str]:
    filled = [index for index, line in enumerate(lines) if line.strip(" \t")]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def _prose(lines: list[str]) -> list[NewCell]:
    content = "\n".join(_trimmed(lines))
    return [NewCell(type="markdown", content=content)] if content else []


def _code_cell(heading: Block, body: Block, file: FileReader | None) -> NewCell:
    filename, where = heading.text, f"Line {heading.start + 1}"
    try:
        check_filename(filename)
    except InvalidInput as error:
        raise InvalidInput(f"{where}: a level-6 heading names a code cell, and {error}") from None
    if body.token.type == "fence":
        if body.text.count("\n") != body.end - body.start - 2:
            raise InvalidInput(f"{where}: the code of {filename} has no closing fence. Add one.")
        content = body.text.removesuffix("\n")
    elif body.token.tag == "p" and LINK.fullmatch(body.text):
        if file is None:
            raise InvalidInput(
                f"{where}: {filename} is a link to a file. Open the Srcbook's folder by its path."
            )
        content = "\n".join(LINE_END.split(file(filename)))
    else:
        raise InvalidInput(f"{where}: put a fenced block with its code after {filename}.")
    return NewCell(type="code", content=content, filename=filename)


def _quoted_cell(marker: Block, quote: Block, lines: list[str]) -> NewCell:
    if quote.token.type != "blockquote_open":
        raise InvalidInput(f"Line {marker.start + 1}: put a block quote after {marker.comment}.")
    unquoted = (re.sub(r"^ *> ?", "", line) for line in _trimmed(lines[quote.start : quote.end]))
    return NewCell(type=QUOTED[marker.comment], content="\n".join(unquoted))


def _only(found: list[Block], what: str, example: str) -> Block:
    if not found:
        raise InvalidInput(f"This is no .src.md notebook: it has no {what}. Add `{example}`.")
    if len(found) > 1:
        raise InvalidInput(
            f"Line {found[1].start + 1}: a .src.md notebook has one {what}, and that is on line "
            f"{found[0].start + 1}. Change or remove this one."
        )
    return found[0]


def _metadata(comment: Block) -> tuple[Language, dict[str, Any]]:
    where = f"The metadata on line {comment.start + 1}"
    metadata = read_object(METADATA.sub(r"\1", comment.comment), where)
    named = str(metadata.pop("language", "")).lower()
    for language in get_args(Language):
        if named == language:
            return language, metadata
    raise InvalidInput(f'{where} needs a "language": one of {", ".join(get_args(Language))}.')


def _stands_alone(lines: list[str]) -> bool:
    """Whether these lines would be read as plain Markdown that ends where they end."""
    try:
        *blocks, last = _blocks([*lines, "", BREAK])
    except LimitExceeded:
        return False
    ends_there = last.start == len(lines) + 1
    return bool(lines) and ends_there and not any(block.is_structure for block in blocks)


def _fenced(filename: str, lines: list[str]) -> str:
    code = "\n".join(lines)
    longest = max(map(len, re.findall(r"`+", code)), default=0)
    fence = "`" * max(3, longest + 1)
    info = {PACKAGE_JSON: "json", REQUIREMENTS: "text"}.get(filename) or language_of(filename)
    return f"{fence}{info}\n{code}\n{fence}"
