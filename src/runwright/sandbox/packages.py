"""Installs packages from PyPI and npm, on the host, for guests to read.

Names may come from guest code and the installers run outside the jail. So only a registry's names
and versions are taken, and no code of a package runs unless the operator allows build scripts.
"""

import asyncio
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
from runwright.keeper import kept_group, signal_group
from runwright.sandbox.node import find_node
from runwright.sandbox.package_names import node_package, python_requirement
from runwright.settings import Settings

# uv doesn't read pip's variables, and an operator's mirror is often set through them.
UV_NAMES_OF_PIP_VARIABLES = {
    "PIP_INDEX_URL": "UV_INDEX_URL",
    "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL",
    "PIP_CERT": "SSL_CERT_FILE",
}
REGISTRY_ONLY = [
    "--ignore-scripts",
    "--no-bin-links",
    *(f"--allow-{source}=none" for source in ("git", "remote", "file", "directory")),
]
STRICT_NPM = "npm@11.19.1"
# The installers look for a project's settings from their working folder upwards.
ROOT = Path("/")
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
    await _run(settings, [*command, "--", *map(str, wanted)], ROOT, defaults | os.environ)
    names: set[str] = {canonicalize_name(requirement.name) for requirement in wanted}
    return await asyncio.to_thread(_python_versions, target, names)


async def install_node(settings: Settings, packages: list[str], root: Path) -> list[str]:
    """Install into `root/node_modules`. Gives `name@version` for each one asked for.

    Guests must not be able to write `root`: npm reads its `package.json` and `.npmrc`.
    """
    wanted = [node_package(text) for text in packages]
    if not wanted:
        return []
    flags = [] if settings.allow_build_scripts else REGISTRY_ONLY
    npm = await strict_npm(settings)
    root.mkdir(parents=True, exist_ok=True)
    async with AsyncFileLock(root / ".npm.lock"):
        await _npm_install(settings, npm, root, [*flags, "--", *map(str, wanted)])
    return [f"{package.name}@{_node_version(root, package.name)}" for package in wanted]


async def strict_npm(settings: Settings) -> Path:
    """The user's npm, or a newer one if that can't keep to the registry.

    An older npm lets a registry's package name a URL or a file of this machine as a dependency.
    """
    npm = (await asyncio.to_thread(find_node, settings)).npm
    known = await _run(
        settings, [str(npm), "config", "get", "allow-file"], ROOT, _npm_env(settings)
    )
    if known.split()[-1:] in (["all"], ["root"], ["none"]):
        return npm
    folder = settings.cache_dir / STRICT_NPM
    folder.mkdir(parents=True, exist_ok=True)
    async with AsyncFileLock(folder / ".npm.lock"):
        if not (folder / "installed").exists():
            await _npm_install(settings, npm, folder, ["--ignore-scripts", STRICT_NPM])
            (folder / "installed").touch()
    return folder / "node_modules" / ".bin" / "npm"


async def _npm_install(settings: Settings, npm: Path, root: Path, arguments: list[str]) -> None:
    command = [str(npm), "install", "--prefix", str(root), "--loglevel=error", "--no-color"]
    command += ["--no-audit", "--no-fund", *arguments]
    await _run(settings, command, root, _npm_env(settings))


def _npm_env(settings: Settings) -> dict[str, str]:
    search_path = [str(find_node(settings).executable.parent), os.environ.get("PATH", os.defpath)]
    return {
        "NODE_EXTRA_CA_CERTS": ssl.get_default_verify_paths().cafile or "",
        **os.environ,
        "PATH": os.pathsep.join(search_path),
        "npm_config_update_notifier": "false",
    }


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


async def _run(settings: Settings, command: list[str], cwd: Path, env: dict[str, str]) -> str:
    installer = Path(command[0]).name
    async with kept_group() as group:
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                cwd=cwd,
                env=env,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                process_group=group,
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
                f"{installer} took more than {settings.install_timeout:g} s. Check that the "
                "registry is reachable, or raise RUNWRIGHT_INSTALL_TIMEOUT."
            ) from None
        finally:
            if process.returncode is None:
                signal_group(group, signal.SIGKILL)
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
    return output.decode(errors="replace")
