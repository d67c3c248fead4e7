"""Lets a plan import the user's own modules in `toolbox_root`.

Their source is sent with the plan, so the sandbox needs no access to the folder.
"""

import re
import tokenize
from importlib import resources
from pathlib import Path

from runwright.tools.python.modules import PRELUDE

IMPORT_LINE = re.compile(r"^.*\bimport.*", re.MULTILINE)
LOADER = """
import importlib.util, linecache, sys

class Loader:
    def find_spec(self, name, *_):
        if name in sources:
            is_package = any(other.startswith(name + ".") for other in sources)
            return importlib.util.spec_from_loader(name, self, is_package=is_package)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        source, file = sources[module.__name__], module.__name__.replace(".", "/") + ".py"
        linecache.cache[file] = (len(source), None, source.splitlines(True), file)
        exec(compile(source, file, "exec"), vars(module))

sys.meta_path.insert(0, Loader())
for name in sources:
    sys.modules.pop(name, None)
"""
PACKAGE = resources.files("runwright.sandbox") / "guest" / "sandbox_py" / "__init__.py"


def is_generated(source: str) -> bool:
    """Whether this is a module that `ToolboxBuilder` wrote, and none of the user's own."""
    originals = (PRELUDE, PACKAGE.read_text(encoding="utf-8"))
    return source.startswith(tuple(text.partition("\n")[0] for text in originals))


def loader_for(root: Path, code: str) -> str:
    """Return a statement that makes the modules importable, or "" if `code` imports none."""
    sources = _sources(root, code)
    return f"exec({LOADER!r}, {{'sources': {sources!r}}})" if sources else ""


def _sources(root: Path, code: str) -> dict[str, str]:
    """Return the source of each module that `code` imports, directly or indirectly."""
    sources: dict[str, str] = {}
    unread = [entry for entry in root.glob("*") if entry.is_dir() or entry.suffix == ".py"]
    texts = [code]
    while texts:
        words = set(re.findall(r"\w+", " ".join(IMPORT_LINE.findall(texts.pop()))))
        for entry in [entry for entry in unread if entry.stem in words]:
            unread.remove(entry)
            found = _read(root, entry)
            sources |= found
            texts += found.values()
    return sources


def _read(root: Path, entry: Path) -> dict[str, str]:
    """Read a module or package, without generated modules, which the sandbox makes itself."""
    sources: dict[str, str] = {}
    generated = set()
    for file in entry.rglob("*.py") if entry.is_dir() else [entry]:
        path = file.relative_to(root).with_suffix("")
        name = ".".join(path.parts).removesuffix(".__init__")
        with tokenize.open(file) as text:
            sources[name] = text.read()
        if is_generated(sources[name]):
            generated.add(name)
        for folder in path.parents[:-1]:  # A package needs no `__init__.py`.
            sources.setdefault(".".join(folder.parts), "")
    if not sources.get("sandbox_py") or "sandbox_py" in generated:
        generated |= {"sandbox_py", "sandbox_py.servers"}
    return {name: source for name, source in sources.items() if name not in generated}
