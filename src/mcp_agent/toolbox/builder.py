"""Writes a user's tools to disk, for a runner of your own. runwright's plans need no files."""

import hashlib
import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mcp_agent._client import client_for
from mcp_agent._modules import PACKAGE, is_generated
from mcp_agent.dev import resolve_dev_user
from runwright.settings import load_settings
from runwright.store.files import create_home
from runwright.tools.results import ToolInfo


def describe(tool: ToolInfo) -> dict[str, Any]:
    names = {"provider": tool.server, "tool": tool.name, "tool_id": f"{tool.server}.{tool.name}"}
    return names | tool.model_dump()


@dataclass(frozen=True)
class ToolboxManifest:
    user_id: str
    tools: list[dict[str, Any]]
    modules: dict[str, str]
    """The source of each module under `sandbox_py.servers`."""


class ToolboxBuilder:
    def __init__(
        self, *, user_id: str | None = None, base_dir: str | os.PathLike[str] | None = None
    ) -> None:
        """Without `base_dir`, each user gets a folder in runwright's home."""
        self.user_id = resolve_dev_user(user_id)
        if base_dir is None:
            folder = hashlib.sha256(self.user_id.encode()).hexdigest()[:16]
            base_dir = create_home(load_settings(user=self.user_id)) / "toolbox" / folder
        self.base_dir = Path(base_dir)

    def build(self) -> ToolboxManifest:
        with client_for(self.user_id) as client:
            tools = client.tools.search(limit=sys.maxsize, detail="full")
            return ToolboxManifest(self.user_id, [*map(describe, tools)], client.tools.modules())

    def persist(self, manifest: ToolboxManifest) -> Path:
        """Write `manifest.json` and `sandbox_py`, in place of earlier ones. Gives the folder."""
        servers = self.base_dir / "sandbox_py" / "servers"
        servers.mkdir(parents=True, exist_ok=True)
        for earlier in servers.glob("*.py"):
            if is_generated(earlier.read_text(encoding="utf-8", errors="replace")):
                earlier.unlink()
        listed = {name: value for name, value in asdict(manifest).items() if name != "modules"}
        files = {
            self.base_dir / "manifest.json": json.dumps(listed, indent=2),
            servers.parent / "__init__.py": PACKAGE.read_text(encoding="utf-8"),
            servers / "__init__.py": f"__all__ = {list(manifest.modules)!r}\n",
            **{servers / f"{name}.py": source for name, source in manifest.modules.items()},
        }
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
        return self.base_dir
