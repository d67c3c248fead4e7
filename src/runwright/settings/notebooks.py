"""Limits of notebooks."""

from pydantic import ByteSize, Field

from runwright.settings.group import GIB, MIB, SettingsGroup
from runwright.settings.sandbox import SandboxSettings
from runwright.settings.web import WebSettings


class NotebookSettings(SettingsGroup):
    notebook_size_limit: ByteSize = Field(
        ByteSize(100 * MIB), gt=0, description="A notebook file that is opened."
    )
    disk_limit: ByteSize = Field(
        ByteSize(10 * GIB), ge=MIB, description="A notebook's files and packages, together."
    )
    max_cells: int = Field(5000, ge=1, description="Cells in one notebook.")
    max_result_images: int = Field(8, ge=0, description="Images in one result of an MCP tool.")
    result_image_limit: ByteSize = Field(
        ByteSize(MIB), gt=0, description="One such image. A larger one is only stored."
    )
    max_wait: float = Field(
        50, ge=0, description="Seconds until a call with no `wait` answers, while its code goes on."
    )
    background_wait: float = Field(
        2, ge=0, description="Seconds that `run --background` gives a cell before the next starts."
    )


class DocumentSettings(WebSettings, NotebookSettings, SandboxSettings):
    """The limits on reading, storing and exporting a notebook."""
