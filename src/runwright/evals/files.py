"""Reads an eval's files, plain or gzipped, up to a limit. These functions block."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from runwright.errors import InvalidInput, LimitExceeded
from runwright.settings.evals import EvalSettings
from runwright.unicode import decode

FilePath = str | os.PathLike[str]

GZIP_MAGIC = b"\x1f\x8b"
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


@dataclass(frozen=True)
class InputLine:
    """One JSON value of a suite or of samples, with its place for use in error messages."""

    source: str
    position: str
    value: Any

    def refusal(self, problem: str) -> InvalidInput:
        return InvalidInput(f"{self.source}, {self.position}: {problem}")


def read_text(settings: EvalSettings, path: FilePath) -> str:
    limit = settings.eval_file_limit
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(limit + 1)
        if data.startswith(GZIP_MAGIC) and len(data) <= limit:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidInput(f"{path} is a damaged gzip file ({error}). Fetch it again.") from None
    except OSError as error:
        raise InvalidInput(f"Can't read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise LimitExceeded(
            f"{path} holds more than {limit.human_readable()}. Split it, or raise "
            "RUNWRIGHT_EVAL_FILE_LIMIT."
        )
    try:
        return decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None


def read_lines(settings: EvalSettings, path: FilePath) -> Iterator[InputLine]:
    """Reads JSON Lines. Skips blank lines, comment lines and a comma at the end of an object."""
    for number, match in enumerate(_LINE.finditer(read_text(settings, path)), start=1):
        # Files that were joined with `cat` keep a byte-order mark each.
        line = match.group().lstrip("\ufeff").strip()
        if not line or line.startswith(("#", "//")):
            continue
        try:
            value = from_json(_without_last_commas(line))
        except ValueError as error:
            cause = str(error).replace("line 1 column", "column")
            raise InvalidInput(
                f"{path}, line {number}: not valid JSON ({cause}). "
                "Write one whole JSON object on each line."
            ) from None
        yield InputLine(str(path), f"line {number}", value)


def _without_last_commas(line: str) -> str:
    line = line.removesuffix(",").rstrip()
    return line[:-1].rstrip().removesuffix(",") + "}" if line.endswith("}") else line
