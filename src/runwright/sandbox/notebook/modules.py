"""Lays out a cell, and the cells that it imports, as files that Node can load.

`a.ts` is compiled to `a.ts.mjs`. Each name by which it is imported (`a.ts`, `a.js`, `a`) is a
symlink to that, so Node's own resolution does the rest and loads it once.
"""

import json
import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

from runwright.errors import InvalidInput, Unavailable
from runwright.json_values import JsonObject
from runwright.sandbox.access import GUEST_CODE
from runwright.sandbox.broker import ToolCatalog
from runwright.unicode import to_utf8

Sources = Callable[[str], Awaitable[str | None]]
"""Returns the source of the cell with this filename, or None if there is no such cell."""
Compile = Callable[[str, str, JsonObject | None], Awaitable[str]]

CELL_NAME = r"[\w-]{1,200}(?:\.[cm]?[jt]s)?"
SIBLING_IMPORT = re.compile(
    rf"""\b(?:from|import|require)[\s(]{{0,40}}["'`]\./({CELL_NAME})["'`]"""
)
STANDS_FOR = {".js": [".js", ".ts"], ".mjs": [".mjs", ".mts"], ".cjs": [".cjs", ".cts"]}
COMPILED_SUFFIX = {".ts": ".mjs", ".mts": ".mjs", ".cts": ".cjs"}
SERVERS = "runwright/servers"
CLIENT = GUEST_CODE / "node" / "client"
PACKAGE = Path("node_modules", "runwright")
MANIFEST = {
    "name": "runwright",
    "type": "module",
    "exports": {".": "./client/index.js", "./servers": "./servers.js"},
}


class Modules:
    def __init__(self, folder: Path, compile_cell: Compile) -> None:
        self._folder = folder
        self._compile = compile_cell
        self._written: dict[str, tuple[str, JsonObject | None, list[str]]] = {}
        self._links: dict[str, str] = {}
        self.servers: list[str] | None = None
        """The names that `runwright/servers` exports, once a cell has imported it."""

    async def lay_out(
        self,
        filename: str,
        sources: Sources,
        tsconfig: JsonObject | None,
        tools: ToolCatalog | None,
    ) -> Path:
        """Writes the cell and those that it imports, if they changed. Returns the file to run."""
        if not re.fullmatch(CELL_NAME, filename):
            raise InvalidInput(f"{filename!r} is not the name of a TypeScript or JavaScript cell.")
        try:
            if not self._written:
                self._prepare()
            wanted = [filename]
            seen = {filename}
            for name in wanted:
                if name == SERVERS:
                    self._export_servers(await tools.module_names() if tools else [])
                    continue
                imports = set(await self._provide(name, sources, tsconfig)) - seen
                wanted += imports
                seen |= imports
        except OSError as error:
            raise Unavailable(
                f"The cell can't be written to disk: {error.strerror}. Free some room in the home."
            ) from None
        return self._folder / _file_of(filename)

    async def _provide(self, name: str, sources: Sources, tsconfig: JsonObject | None) -> list[str]:
        """Makes one import name loadable, and returns the names that its cell imports in turn."""
        stem, suffix = os.path.splitext(name)
        for candidate in STANDS_FOR.get(suffix, [suffix] if suffix else [".ts", ".js"]):
            filename = stem + candidate
            if (source := await sources(filename)) is not None:
                imports = await self._write(filename, source, tsconfig)
                if name != filename:
                    self._written.pop(name, None)
                if name != _file_of(filename):
                    self._link(name, _file_of(filename))
                return imports
        # A deleted cell must not live on as a file.
        self._written.pop(name, None)
        self._links.pop(name, None)
        (self._folder / name).unlink(missing_ok=True)
        return []

    async def _write(self, filename: str, source: str, tsconfig: JsonObject | None) -> list[str]:
        known = self._written.get(filename)
        if known and known[:2] == (source, tsconfig):
            return known[2]
        file = _file_of(filename)
        code = source if file == filename else await self._compile(filename, source, tsconfig)
        self._replace(file, code)
        self._links.pop(file, None)
        imports = SIBLING_IMPORT.findall(code) + [SERVERS] * (SERVERS in code)
        self._written[filename] = (source, tsconfig, imports)
        return imports

    def _export_servers(self, names: list[str]) -> None:
        if names != self.servers:
            lines = ['import { serverModule } from "./client/servers.js";']
            for number, name in enumerate(map(json.dumps, names)):
                lines.append(f"const server{number} = serverModule({name});")
                lines.append(f"export {{ server{number} as {name} }};")
            self._replace(PACKAGE / "servers.js", "\n".join(lines))
            self.servers = names

    def _replace(self, file: str | Path, text: str) -> None:
        """Writes a file so that a cell that is starting right now never reads half of it."""
        draft = self._folder / ".draft"
        draft.unlink(missing_ok=True)
        draft.write_bytes(to_utf8(text))
        draft.replace(self._folder / file)

    def _link(self, name: str, target: str) -> None:
        if self._links.get(name) != target:
            draft = self._folder / ".draft"
            draft.unlink(missing_ok=True)
            draft.symlink_to(target)
            draft.replace(self._folder / name)
            self._links[name] = target

    def _prepare(self) -> None:
        if (package := self._folder / PACKAGE).is_symlink():  # 0.2.0 linked it to the client.
            package.unlink()
        package.mkdir(parents=True, exist_ok=True)
        if not (manifest := self._folder / "package.json").exists() or not manifest.stat().st_size:
            manifest.write_text('{"type": "module"}')
        self._replace(PACKAGE / "package.json", json.dumps(MANIFEST))
        self._link(str(PACKAGE / "client"), str(CLIENT))


def _file_of(filename: str) -> str:
    return filename + COMPILED_SUFFIX.get(os.path.splitext(filename)[1], "")
