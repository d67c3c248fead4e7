"""The `notebooks` toolset. Importing its parts declares their tools, resources and prompts."""

from runwright.server.toolsets.notebooks import files, resources, tools
from runwright.server.toolsets.notebooks.shapes import toolset

__all__ = ["files", "resources", "tools", "toolset"]
