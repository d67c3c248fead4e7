"""A tool's file on this machine."""

from importlib.util import decode_source
from pathlib import Path

from runwright.errors import InvalidInput, LimitExceeded
from runwright.notebooks.formats import files
from runwright.saved import notebook
from runwright.settings import Settings


def read_tool_file(settings: Settings, given: str | Path) -> tuple[str, str]:
    """The name that the file suggests, and the code of a `NewTool`."""
    path = files.full_path(given)
    name = path.name.partition(".")[0].replace(" ", "_")
    if path.is_dir() or path.suffix.lower() == ".ipynb":
        return name, notebook.as_file(files.load(settings, path))
    try:
        with path.open("rb") as file:
            data = file.read(settings.source_limit + 1)
    except OSError as error:
        raise InvalidInput(f"Can't read {path}: {error.strerror}.") from None
    if len(data) > (limit := settings.source_limit):
        raise LimitExceeded(f"{path} is larger than {limit.human_readable()} (--source-limit).")
    try:
        return name, decode_source(data)
    except (SyntaxError, UnicodeError):
        raise InvalidInput(f"{path} is not text in UTF-8. Save it in that encoding.") from None
