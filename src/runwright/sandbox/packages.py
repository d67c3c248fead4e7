"""Installs packages from PyPI and npm, on the host, for guests to read.

Names may come from guest code and the installers run outside the jail. So only a registry's names
and versions are taken, and no code of a package runs unless the operator allows build scripts.
"""

import asyncio
import contextlib
import json
import os
import re
import signal
import ssl
import sys
from importlib.metadata import distributions
from pathlib import Path

from filelock import AsyncFileLock
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from runwright.errors import InvalidInput, Unavailable
from runwright.sandbox.node import find_node
from runwright.sandbox.package_names import node_package, python_requirement
from runwright.settings import Settings

# uv doesn't read pip's variables, and an operator's mirror is often set through them.
UV_NAMES_OF_PIP_VARIABLES = {
    "PIP_INDEX_URL": "UV_INDEX_URL",
    "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL",
    "PIP_CERT": "SSL_CERT_FILE",
}
SHOWN_ERROR_CHARACTERS = 2000
URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s@]+@")


async def install_python(settings: Settings, requirements: list[str], target: Path) -> list[str]:
    """Install into `target`, with bytecode. Gives `name==version` for each one asked for."""
    wanted = [python_requirement(text) for text in requirements]
    if not wanted:
        return []
    command = [find_uv_bin(), "pip", "install", "--quiet", "--color=never", "--compile-bytecode"]
    command += ["--python", sys.executable, "--target", str(target)]
    if not settings.allow_build_scripts:
        command.append("--only-binary=:all:")
    defaults = {"UV_SYSTEM_CERTS": "1"} | {
        ours: os.environ[pips]
        for pips, ours in UV_NAMES_OF_PIP_VARIABLES.items()
        if os.environ.get(pips)
    }
    # uv looks for a project's configuration from its working folder upwards.
    await _run(settings, [*command, "--", *map(str, wanted)], Path("/"), defaults | os.environ)
    names: set[str] = {canonicalize_name(requirement.name) for requirement in wanted}
    return await asyncio.to_thread(_python_versions, target, names)


async def install_node(settings: Settings, packages: list[str], root: Path) -> list[str]:
    """Install into `root/node_modules`. Gives `name@version` for each one asked for.

    Guests must not be able to write `root`: npm reads its `package.json` and `.npmrc`.
    """
    wanted = [node_package(text) for text in packages]
    if not wanted:
        return []
    node = find_node(settings)
    command = [str(node.npm), "install", "--prefix", str(root), "--loglevel=error", "--no-color"]
    command += ["--no-audit", "--no-fund", "--no-update-notifier", "--no-bin-links"]
    if settings.allow_build_scripts:
        command.remove("--no-bin-links")
    else:
        # A dependency from git is built even with --ignore-scripts. Older npm has no allow-git.
        command += ["--ignore-scripts", "--git=false"]
        command += [f"--allow-{source}=none" for source in ("git", "remote", "file", "directory")]
    search_path = [str(Path(node.executable).parent), os.environ.get("PATH", os.defpath)]
    system_certificates = ssl.get_default_verify_paths().cafile or ""
    environment = {"NODE_EXTRA_CA_CERTS": system_certificates, **os.environ}
    environment["PATH"] = os.pathsep.join(search_path)
    root.mkdir(parents=True, exist_ok=True)
    async with AsyncFileLock(root / ".npm.lock"):
        await _run(settings, [*command, "--", *map(str, wanted)], root, environment)
    return [f"{package.name}@{_node_version(root, package.name)}" for package in wanted]


def _python_versions(target: Path, names: set[str]) -> list[str]:
    found = (entry.metadata for entry in distributions(path=[str(target)]))
    return sorted(
        f"{entry['Name']}=={entry['Version']}"
        for entry in found
        if canonicalize_name(entry["Name"]) in names
    )


def _node_version(root: Path, name: str) -> str:
    manifest = root / "node_modules" / name / "package.json"
    return str(json.loads(manifest.read_bytes()).get("version"))


async def _run(settings: Settings, command: list[str], cwd: Path, env: dict[str, str]) -> None:
    installer = Path(command[0]).name
    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=cwd,
            env=env,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise Unavailable(
            f"Can't start {installer}: {error.strerror}. Run `runwright doctor` for the fix."
        ) from None
    try:
        async with asyncio.timeout(settings.install_timeout):
            output, _ = await process.communicate()
    except TimeoutError:
        raise Unavailable(
            f"{installer} took more than {settings.install_timeout:g} s. Check that the registry "
            "is reachable, or raise RUNWRIGHT_INSTALL_TIMEOUT."
        ) from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    if process.returncode:
        said = URL_CREDENTIALS.sub("***@", output.decode(errors="replace")).strip()
        builds = (
            ""
            if settings.allow_build_scripts
            else " A package that must be built needs the operator's --allow-build-scripts."
        )
        raise InvalidInput(
            "The install failed. Check the names and versions, and that the registry is "
            f"reachable.{builds} {installer} said:\n{said[-SHOWN_ERROR_CHARACTERS:]}"
        )
