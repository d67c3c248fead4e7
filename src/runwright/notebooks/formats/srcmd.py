"""Srcbook's `.src.md`: Markdown in which a level-6 heading and a fenced block make a code cell.

Two comments of our own keep what that can't say, and Srcbook reads past them. `BREAK` stands
between two Markdown cells. A `QUOTED` comment marks the block quote after it as one cell, for text
that would otherwise be read as a title or a filename, or would swallow the cells after it.
"""

import json
import re
from collections.abc import Callable
from typing import Any, get_args

from runwright.errors import InvalidInput, LimitExceeded
from runwright.notebooks.checks import check_cell_count
from runwright.notebooks.filenames import (
    DEPENDENCY_FILES,
    PACKAGE_JSON,
    REQUIREMENTS,
    check_filename,
    language_of,
)
from runwright.notebooks.formats.blocks import Block, too_long, top_level_blocks
from runwright.notebooks.formats.loose_json import read_object
from runwright.notebooks.model import CellType, Document, Language, NewCell
from runwright.settings import Settings

METADATA = re.compile(r"<!--\s*srcbook:(.*)-->", re.DOTALL)
BREAK = "<!-- runwright:break -->"
QUOTED: dict[str, CellType] = {
    "<!-- runwright:markdown -->": "markdown",
    "<!-- runwright:raw -->": "raw",
}
LINK = re.compile(r"\[[^\]\n]*\]\([^)\n]*\)")
ROOM_FOR_MARKUP = 4096

FileReader = Callable[[str], str]
"""Gives the text of a cell's file in a Srcbook's folder, by its filename."""


def read(settings: Settings, text: str, read_file: FileReader | None = None) -> Document:
    text = _with_lf(text) + "\n"
    # Quoting can double a cell's length, and two fences can add as much again.
    longest = 3 * settings.source_limit + ROOM_FOR_MARKUP
    single: dict[str, Block] = {}
    cells: list[NewCell] = []
    done = 0
    blocks = top_level_blocks(text, longest)
    for block in blocks:
        if block.start - done > settings.source_limit + ROOM_FOR_MARKUP:
            raise too_long(text.count("\n", 0, done) + 1)
        if not _is_structure(block):
            continue
        cells += _prose(text[done : block.start])
        last = block
        if block.kind == "h6":
            last = next(blocks, block)
            cells.append(_code_cell(block, last, text, read_file))
        elif _comment(block) in QUOTED:
            last = next(blocks, block)
            cells.append(_quoted_cell(block, last, text))
        elif _comment(block) != BREAK:
            _note_only(
                single, "level-1 heading" if block.kind == "h1" else "metadata comment", block
            )
        check_cell_count(settings, len(cells))
        done = last.end
    cells += _prose(text[done:])
    comment = _needed(single, "metadata comment", '<!-- srcbook:{"language":"typescript"} -->')
    language, metadata = _metadata(comment)
    title = _needed(single, "level-1 heading", "# Title").text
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
        content = _with_lf(cell.content)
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


def _with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _comment(block: Block) -> str:
    return block.text.strip() if block.kind == "html_block" else ""


def _is_structure(block: Block) -> bool:
    comment = _comment(block)
    is_ours = comment == BREAK or comment in QUOTED
    return block.kind in ("h1", "h6") or is_ours or bool(METADATA.fullmatch(comment))


def _trimmed(text: str) -> str:
    """Without blank lines at either end."""
    first, last = len(text) - len(text.lstrip(" \t\n")), len(text.rstrip(" \t\n"))
    return text[text.rfind("\n", 0, first) + 1 : (text + "\n").find("\n", last)] if last else ""


def _prose(text: str) -> list[NewCell]:
    content = _trimmed(text)
    return [NewCell(type="markdown", content=content)] if content else []


def _code_cell(heading: Block, body: Block, text: str, file: FileReader | None) -> NewCell:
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
        content = _with_lf(file(filename))
    else:
        raise InvalidInput(f"{where}: put a fenced block with its code after {filename}.")
    return NewCell(type="code", content=content, filename=filename)


def _quoted_cell(marker: Block, quote: Block, text: str) -> NewCell:
    if quote.kind != "blockquote_open":
        raise InvalidInput(f"Line {marker.line}: put a block quote after {_comment(marker)}.")
    content = re.sub(r"(?m)^ *> ?", "", _trimmed(text[quote.start : quote.end]))
    return NewCell(type=QUOTED[_comment(marker)], content=content)


def _note_only(found: dict[str, Block], what: str, block: Block) -> None:
    if found.setdefault(what, block) is not block:
        raise InvalidInput(
            f"Line {block.line}: a .src.md notebook has one {what}, and that is on line "
            f"{found[what].line}. Change or remove this one."
        )


def _needed(found: dict[str, Block], what: str, example: str) -> Block:
    if what not in found:
        raise InvalidInput(f"This is no .src.md notebook: it has no {what}. Add `{example}`.")
    return found[what]


def _metadata(comment: Block) -> tuple[Language, dict[str, Any]]:
    where = f"The metadata on line {comment.line}"
    metadata = read_object(METADATA.sub(r"\1", _comment(comment)), where)
    named = str(metadata.pop("language", "")).lower()
    for language in get_args(Language):
        if named == language:
            return language, metadata
    raise InvalidInput(f'{where} needs a "language": one of {", ".join(get_args(Language))}.')


def _stands_alone(markdown: str) -> bool:
    """Whether this would be read as plain Markdown that ends where it ends."""
    probe = f"{markdown}\n\n{BREAK}\n"
    try:
        *blocks, last = top_level_blocks(probe, len(probe))
    except LimitExceeded:
        return False
    ends_there = last.start == len(markdown) + 2
    return bool(markdown) and ends_there and not any(map(_is_structure, blocks))


def _fenced(filename: str, code: str) -> str:
    longest = max(map(len, re.findall(r"`+", code)), default=0)
    fence = "`" * max(3, longest + 1)
    info = {PACKAGE_JSON: "json", REQUIREMENTS: "text"}.get(filename) or language_of(filename)
    return f"{fence}{info}\n{code}\n{fence}"
