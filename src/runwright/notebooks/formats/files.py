"""Reads and writes notebooks of either format, as text or on disk. These functions block."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from runwright.errors import Conflict, InvalidInput, LimitExceeded
from runwright.notebooks.checks import read_object
from runwright.notebooks.formats import srcmd
from runwright.notebooks.model import Document, Format, Replace
from runwright.settings.notebooks import DocumentSettings
from runwright.unicode import decode

README = "README.md"
TSCONFIG = "tsconfig.json"
FORMATS_BY_SUFFIX: dict[str, Format] = {".ipynb": "ipynb", ".md": "srcmd", ".html": "html"}
ENDINGS = {"srcmd": ".src.md", "ipynb": ".ipynb", "html": ".html", None: ".src.md, .ipynb or .html"}
HTML_START = b'<!doctype html><meta name="generator" content="runwright">'


def parse(
    settings: DocumentSettings,
    content: str | bytes,
    name: str | None = None,
    read_file: srcmd.CellFileReader | None = None,
) -> Document:
    """Parse a `.src.md` or `.ipynb`. The file's `name` gives a title to an `.ipynb` with none."""
    _check_size(settings, len(content))
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    _check_size(settings, len(data))
    text = _decode(data, "The notebook")
    is_named_ipynb = (name or "").lower().endswith(".ipynb")
    if not is_named_ipynb and not text.lstrip().startswith("{"):
        return srcmd.read(settings, text, read_file)
    from runwright.notebooks.formats import ipynb

    return ipynb.read(settings, text, Path(name or "").stem.strip() or "Untitled")


def render(settings: DocumentSettings, document: Document, format: Format) -> str:
    return "".join(_pieces(settings, document, format))


def full_path(path: str | Path) -> Path:
    try:
        if path and b"\0" not in os.fsencode(path):
            return Path(os.path.abspath(os.path.expanduser(path)))
    except UnicodeError:
        pass
    raise InvalidInput(f"{str(path)[:200]!a} can't be a path on this system. Check it.")


def load(settings: DocumentSettings, path: Path) -> Document:
    """Read a notebook file, or a Srcbook's folder."""
    file = path / README if os.path.isdir(path) else path
    folder = _FolderReader(settings, file.parent)
    name = os.fsencode(file.name).decode(errors="replace")
    document = parse(settings, folder.read_bytes(file), name, folder.read_cell)
    extras = {**document.extras, "folder": str(file.parent), "digests": folder.digests}
    if folder.has_cells and (file.parent / TSCONFIG).is_file():
        tsconfig = read_object(folder.read_text(TSCONFIG), TSCONFIG)
        extras["srcbook"] = extras["srcbook"] | {TSCONFIG: tsconfig}
    return document.model_copy(update={"extras": extras})


def check_target(settings: DocumentSettings, path: Path, format: Format | None = None) -> Format:
    """Check that an export to `path` would replace nothing but a notebook, and give its format."""
    named = "srcmd" if os.path.isdir(path) else FORMATS_BY_SUFFIX.get(path.suffix.lower())
    if named is None or format not in (None, named):
        raise InvalidInput(f"Can't export to {path}: end the name in {ENDINGS[format]}.")
    if not os.path.isdir(path.parent):
        raise InvalidInput(f"Can't export to {path}: there is no such folder. Create it first.")
    if not os.access(path if os.path.isdir(path) else path.parent, os.W_OK):
        raise InvalidInput(f"Can't export to {path}: the folder is read-only. Give another path.")
    _replaceable(settings, path)
    return named


def save(
    settings: DocumentSettings,
    document: Document,
    path: Path,
    format: Format,
    replace: Replace = "unedited",
) -> tuple[str | None, dict[str, str]]:
    """Write a file, or the folder form if `path` is a folder.

    Gives the text, if it is short, and the digest of each file that was written.
    """
    files: dict[Path, Iterable[str]] = {path: _pieces(settings, document, format)}
    if path.is_dir():
        files = {file: [text] for file, text in _folder_files(document, path).items()}
    replaceable = _replaceable(settings, path)
    if (path / "src").is_symlink():
        raise _not_a_notebook(path / "src")
    for file in files:
        if os.path.lexists(file) and file not in replaceable:
            raise _not_a_notebook(file)
    try:
        for file in files:
            _check_no_work_is_lost(file, document.extras.get("digests", {}), replace)
        digests = {_key(file): _replace(file, content) for file, content in files.items()}
    except OSError as error:
        raise InvalidInput(f"Can't write {path}: {error.strerror}. Give another path.") from None
    text = ""
    for piece in _pieces(settings, document, format):
        if len(text := text + piece) > settings.result_output_limit:
            return None, digests
    return text, digests


def _pieces(settings: DocumentSettings, document: Document, format: Format) -> Iterable[str]:
    if format == "srcmd":
        return [srcmd.write(document)]
    if format == "html":
        from runwright.notebooks.html import export

        return [export.write(settings, document)]
    if format != "ipynb":
        raise InvalidInput(f"There is no format {format!r}. Give srcmd, ipynb or html.")
    from runwright.notebooks.formats import ipynb

    return ipynb.write(document)


class _FolderReader:
    """Reads the files of one notebook, which share one size limit."""

    def __init__(self, settings: DocumentSettings, path: Path) -> None:
        self.has_cells = False
        self.digests: dict[str, str] = {}
        self._settings = settings
        self._path = path
        self._size = 0

    def read_bytes(self, file: Path) -> bytes:
        try:
            _check_size(self._settings, self._size + file.stat().st_size)
            # A pipe or a device may never end, and the server's own input is one.
            if not file.is_file():
                raise InvalidInput(f"{file} is not an ordinary file. Give a notebook's path.")
            data = file.read_bytes()
        except OSError as error:
            raise InvalidInput(f"Can't read {file}: {error.strerror}. Check the path.") from None
        self._size += len(data)
        self.digests[_key(file)] = hashlib.sha256(data).hexdigest()
        return data

    def read_text(self, relative: str) -> str:
        file = self._path / relative
        if not Path(os.path.realpath(file)).is_relative_to(os.path.realpath(self._path)):
            raise InvalidInput(f"{file} is a link out of the notebook's folder. Put a copy there.")
        return _decode(self.read_bytes(file), str(file))

    def read_cell(self, filename: str) -> str:
        self.has_cells = True
        return self.read_text(srcmd.path_in_folder(filename))


def _check_size(settings: DocumentSettings, size: int) -> None:
    if size > settings.notebook_size_limit:
        raise LimitExceeded(
            f"A notebook may have at most {settings.notebook_size_limit:,} bytes. Clear its "
            "outputs, split it, or raise RUNWRIGHT_NOTEBOOK_SIZE_LIMIT."
        )


def _decode(data: bytes, what: str) -> str:
    try:
        return decode(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{what} is not UTF-8 text (line {line}). Save it as UTF-8.") from None


def _folder_files(document: Document, folder: Path) -> dict[Path, str]:
    files = {
        folder / srcmd.path_in_folder(cell.filename): cell.content
        for cell in document.cells
        if cell.filename
    }
    if tsconfig := document.extras.get("srcbook", {}).get(TSCONFIG):
        files[folder / TSCONFIG] = json.dumps(tsconfig, indent=2) + "\n"
    return files | {folder / README: srcmd.write(document, links=True)}


def _replaceable(settings: DocumentSettings, path: Path) -> set[Path]:
    """Give the files of the notebook that is now at `path`. Any other file there is refused."""
    file = path / README if path.is_dir() else path
    if not os.path.lexists(file):
        return set()
    if not file.is_file():
        raise _not_a_notebook(file)
    with contextlib.suppress(OSError), file.open("rb") as stream:
        if stream.read(len(HTML_START)) in (b"", HTML_START):
            return {file}
    try:
        present = load(settings, path)
    except InvalidInput:
        raise _not_a_notebook(file) from None
    return set(_folder_files(present, path)) if path.is_dir() else {path}


def _check_no_work_is_lost(file: Path, digests: dict[str, str], replace: Replace) -> None:
    known = digests.get(_key(file))
    if replace == "any" or (replace == "unedited" and not known):
        return
    if not file.exists() or not file.stat().st_size:
        return
    with file.open("rb") as stream:
        if hashlib.file_digest(stream, "sha256").hexdigest() == known:
            return
    cause = "has changed since this notebook" if known else "exists, and this notebook has never"
    fix = "give overwrite=true" if replace == "seen" else "delete the file first"
    raise Conflict(
        f"{file} {cause} opened or saved it, so it won't be replaced. Give another path, or {fix} "
        "if what it holds may be lost."
    )


def _key(file: Path) -> str:
    """Name a file in the same way, whichever links lead to its folder."""
    return os.path.join(os.path.realpath(file.parent), file.name)


def _not_a_notebook(file: Path) -> InvalidInput:
    return InvalidInput(f"{file} is no notebook, so it won't be replaced. Give another path.")


def _replace(file: Path, content: Iterable[str]) -> str:
    """Write a file atomically, and give its digest. A symbolic link is replaced, not followed."""
    file.parent.mkdir(exist_ok=True)
    draft = file.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb+") as stream:
            stream.writelines(map(str.encode, content))
            stream.flush()
            os.fsync(stream.fileno())
            stream.seek(0)
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        if file.exists():
            shutil.copymode(file, draft)
        draft.replace(file)
        return digest
    finally:
        draft.unlink(missing_ok=True)
