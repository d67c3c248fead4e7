"""The jail, its limits, and the operator's ways to widen it."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, ByteSize, Field

from runwright.settings.core import CoreSettings
from runwright.settings.group import GIB, MIB, AnyCase, CommaList, UserPath
from runwright.settings.machine import total_memory

JailName = Literal["auto", "bubblewrap", "landlock", "seatbelt", "none"]


def _absolute(path: Path) -> Path:
    """Not resolved: a venv's interpreter is a link to one that knows nothing of the venv."""
    return Path(os.path.abspath(path.expanduser()))


class SandboxSettings(CoreSettings):
    sandbox: Annotated[JailName, AnyCase] = Field(
        "auto", description="The jail. auto takes the first that passes its self-test."
    )
    allow_network: bool = Field(False, description="Let guest code use the network.")
    mount: CommaList = Field([], description="Folders that guest code may read, as DIR[:rw].")
    workdir: UserPath | None = Field(
        None, description="A folder that guest code starts in, and may write."
    )
    pass_env: CommaList = Field([], description="Variables that guest code may see.")
    allow_build_scripts: bool = Field(
        False, description="Let installs build source packages and run npm scripts, unjailed."
    )
    python: Annotated[Path, AfterValidator(_absolute)] | None = Field(
        None, description="A venv, conda environment or interpreter for kernels and plans."
    )
    packages: CommaList = Field([], description="PyPI packages that every notebook has.")
    plan_packages: CommaList = Field([], description="PyPI packages that plans can import.")
    node: UserPath | None = Field(
        None, description="The Node program. Unset: found on PATH or in the usual places."
    )

    cell_timeout: float = Field(30, gt=0, description="Seconds for a cell or plan.")
    max_cell_timeout: float = Field(3600, gt=0, description="Most seconds a call may ask for.")
    install_timeout: float = Field(600, gt=0, description="Seconds for one install of packages.")
    memory_limit: ByteSize = Field(
        default_factory=lambda: ByteSize(max(2 * GIB, total_memory() // 2)),
        ge=128 * MIB,
        description="Memory for a kernel, a JS cell or a plan. Unset: half of the machine's, "
        "and at least 2 GiB.",
    )
    memory_reserve: ByteSize = Field(
        ByteSize(256 * MIB), description="Memory of the machine that guest code must leave free."
    )
    process_limit: int = Field(256, ge=8, description="Processes for a kernel, JS cell or plan.")
    file_size_limit: ByteSize = Field(
        ByteSize(GIB), gt=0, description="Size of one file that guest code writes."
    )
    variables_size_limit: ByteSize = Field(
        ByteSize(8 * GIB), description="A notebook's variables, as they are kept on disk."
    )
    variables_timeout: float = Field(
        120, gt=0, description="Seconds for saving a notebook's variables, and for loading them."
    )
    result_output_limit: int = Field(
        20_000, ge=200, description="Characters of each output stream in one result."
    )
    kept_output_limit: ByteSize = Field(
        ByteSize(16 * MIB), ge=1024, description="Output kept of each stream of a cell."
    )
    source_limit: ByteSize = Field(ByteSize(MIB), gt=0, description="A cell's or plan's source.")
    message_limit: ByteSize = Field(
        ByteSize(32 * MIB), ge=MIB, description="One message from guest code, such as a result."
    )
    max_kernels: int = Field(32, ge=1, description="Notebooks that are live at once.")
    max_kernels_per_user: int = Field(32, ge=1, description="The same, for one user.")
    max_parallel_code: int = Field(
        16, ge=1, description="JS cells of one notebook, or plans of one user, running at once."
    )
