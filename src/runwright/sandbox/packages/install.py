"""Installs packages from PyPI and npm, on the host, for guests to read.

Names may come from guest code and the installers run outside the jail. So only a registry's names
and versions are taken, and no code of a package runs unless the operator allows build scripts.
"""

import asyncio
import json
import os
import re
import shutil
import signal
import ssl
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

from filelock import AsyncFileLock
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from runwright.errors import InvalidInput, Unavailable
from runwright.process_groups import guarded_group, signal_group
from runwright.rights import Rights
from runwright.sandbox.jails.scratch import remove_trees
from runwright.sandbox.node import find_node
from runwright.sandbox.package_names import node_package, python_requirement
from runwright.sandbox.packages import pip_settings
from runwright.sandbox.python import UserPython
from runwright.settings.sandbox import SandboxSettings
from runwright.work import current_rights

REGISTRY_ONLY = [
    "--ignore-scripts",
    "--no-bin-links",
    *(f"--allow-{source}=none" for source in ("git", "remote", "file", "directory")),
]
STRICT_NPM = "npm@11.19.1"
STRICT_NPM_NEEDS_NODE = (20, 17)
NPM_FILES = ("package.json", "package-lock.json")
DIST_INFO = re.compile(r"([a-z0-9](?:[\w.]*[a-z0-9])?)-(\d+(?:\.\d+)*)\.dist-info", re.I | re.A)
# Installers write the second form where the path is long or has spaces.
PYTHON_SHEBANG = re.compile(rb"#!/\S*python\S*\n|#!/bin/sh\n'''exec' .*\n' '''\n")
# Installers run here, since they look for a project's settings from their working folder up.
ROOT = Path("/")
SHOWN_ERROR_CHARACTERS = 2000
URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s@]+@")


async def install_python(
    settings: SandboxSettings,
    requirements: list[str],
    target: Path,
    python: UserPython | None = None,
    beside: Sequence[Path] = (),
    pins: Sequence[str] = (),
    *,
    exact: bool = False,
) -> list[str]:
    """Installs into `target`, and returns `name==version` for each requirement.

    The packages shadow those of `python` and `beside`, whose versions are kept where they fit. If
    `pins` are given, only those versions are installed. With `exact`, the packages that the
    requirements don't need are removed from `target`.
    """
    wanted = [python_requirement(text) for text in requirements]
    if not wanted:
        if exact and target.exists():
            await _in_thread(remove_trees, *target.iterdir())
        return []
    draft = target.with_name(f".{target.name}.draft")
    options = ["--target", str(draft), "--constraints", "-", *(["--exact"] if exact else [])]
    options += [] if python and not python.base else ["--compile-bytecode"]

    async def install(constraints: str) -> None:
        await run_uv(settings, python, "install", [*options, "--", *map(str, wanted)], constraints)

    folders = [*beside, *(python.site_packages if python else [])]
    present = "" if pins else await asyncio.to_thread(_pins, folders)
    async with _staged(target, draft):
        # uv leaves the bytecode of a one-file package, which may seem to fit its next version.
        await asyncio.to_thread(shutil.rmtree, draft / "__pycache__", ignore_errors=True)
        try:
            await install(present or "\n".join(pins))
        except InvalidInput:
            if not present:
                raise
            await install("")
        await asyncio.to_thread(_make_scripts_portable, draft / "bin")
    names: set[str] = {canonicalize_name(requirement.name) for requirement in wanted}
    return await asyncio.to_thread(_python_versions, target, names)


async def install_node(settings: SandboxSettings, packages: list[str], root: Path) -> list[str]:
    """Install into `root/node_modules`, and remove all else. Gives `name@version` for each one.

    Guests must not be able to write `root`: npm reads its `package.json`.
    """
    wanted = [node_package(text) for text in packages]
    if not wanted:
        await _in_thread(remove_trees, *(root / name for name in ("node_modules", *NPM_FILES)))
        return []
    await _in_thread(partial(_keep_listed, {package.name for package in wanted}), root)
    await run_npm(settings, root, ["install", "--", *map(str, wanted)])
    return [f"{package.name}@{_node_version(root, package.name)}" for package in wanted]


async def run_uv(
    settings: SandboxSettings,
    python: UserPython | None,
    verb: str,
    arguments: list[str],
    stdin: str,
) -> None:
    """Runs a command of `uv pip` for that Python, on the operator's indexes."""
    command = [find_uv_bin(), "pip", verb, "--quiet", "--color=never"]
    if python and not python.base:
        command += ["--python", sys.executable, "--python-version", python.version]
    else:
        command += ["--python", str(python.base) if python else sys.executable]
    if not _may_build(settings):
        command.append("--only-binary=:all:")
    options, variables = await asyncio.to_thread(pip_settings.for_uv, settings, python)
    environment = {"UV_SYSTEM_CERTS": "1", **variables, **os.environ}
    await _run(settings, [*command, *options, *arguments], ROOT, environment, stdin)


async def run_npm(settings: SandboxSettings, root: Path, arguments: list[str]) -> None:
    """Runs `npm install` or `npm ci` in the project at `root`, on the operator's registry."""
    flags = [] if _may_build(settings) else REGISTRY_ONLY
    await _npm_install(settings, await strict_npm(settings), root, [*flags, *arguments])


async def strict_npm(settings: SandboxSettings) -> Path:
    """The user's npm, or a newer one if that can't keep to the registry.

    An older npm lets a registry's package name a URL or a file of this machine as a dependency.
    """
    node = await asyncio.to_thread(find_node, settings)
    npm = node.npm
    known = await _run(
        settings, [str(npm), "config", "get", "allow-file"], ROOT, _npm_env(settings)
    )
    if known.split()[-1:] in (["all"], ["root"], ["none"]):
        return npm
    if node.release < STRICT_NPM_NEEDS_NODE:
        raise Unavailable(
            f"Safe installs need npm 11, which doesn't run on Node {node.version}. "
            "Install Node 20.17 or newer."
        )
    folder = settings.cache_dir / STRICT_NPM
    program = folder / "node_modules" / ".bin" / "npm"
    if not program.exists():
        await _npm_install(settings, npm, folder, ["install", "--ignore-scripts", STRICT_NPM])
    return program


async def _npm_install(
    settings: SandboxSettings, npm: Path, root: Path, arguments: list[str]
) -> None:
    draft = root / ".npm.draft"
    draft.mkdir(parents=True, exist_ok=True)
    command = [str(npm), "--prefix", str(draft), "--loglevel=error", "--no-color"]
    command += ["--no-audit", "--no-fund", *arguments]
    async with AsyncFileLock(root / ".npm.lock"):
        async with _staged(root / "node_modules", draft / "node_modules"):
            (draft / "node_modules" / ".package-lock.json").unlink(missing_ok=True)
            for name in NPM_FILES:
                (draft / name).unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    shutil.copyfile(root / name, draft / name)
            await _run(settings, command, draft, _npm_env(settings))
        for name in NPM_FILES:
            with suppress(FileNotFoundError):
                (draft / name).replace(root / name)


def _keep_listed(names: set[str], root: Path) -> None:
    """Takes all other packages out of `root/package.json`, so that npm removes them."""
    file = root / "package.json"
    with suppress(FileNotFoundError):
        manifest = json.loads(file.read_bytes())
        listed = manifest.get("dependencies", {})
        if listed.keys() - names:
            manifest["dependencies"] = {name: listed[name] for name in listed.keys() & names}
            (draft := root / ".package.json.draft").write_text(json.dumps(manifest), "utf-8")
            draft.replace(file)


def _npm_env(settings: SandboxSettings) -> dict[str, str]:
    search_path = [str(find_node(settings).executable.parent), os.environ.get("PATH", os.defpath)]
    return {
        "NODE_EXTRA_CA_CERTS": ssl.get_default_verify_paths().cafile or "",
        **os.environ,
        "PATH": os.pathsep.join(search_path),
        "npm_config_update_notifier": "false",
    }


def _pins(folders: Sequence[Path]) -> str:
    """Returns constraints for the installed versions.

    It reads only folders' names, since a guest may have written their contents.
    """
    names = (entry.name for folder in folders for entry in folder.glob("*.dist-info"))
    found = filter(None, map(DIST_INFO.fullmatch, names))
    versions = {canonicalize_name(match[1]): match[2] for match in reversed(list(found))}
    return "".join(f"{name}=={version}\n" for name, version in versions.items())


def _make_scripts_portable(folder: Path) -> None:
    """Points scripts to the `python` on PATH, since the installer's may not be in the jail."""
    for script in folder.glob("*"):
        if script.is_file() and not script.is_symlink() and script.stat().st_nlink == 1:
            text = script.read_bytes()
            if found := PYTHON_SHEBANG.match(text):
                script.write_bytes(b"#!/usr/bin/env python\n" + text[found.end() :])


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


async def _run(
    settings: SandboxSettings, command: list[str], cwd: Path, env: dict[str, str], stdin: str = ""
) -> str:
    installer = Path(command[0]).name
    async with guarded_group() as group:
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                cwd=cwd,
                env=env,
                stdin=asyncio.subprocess.PIPE,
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
                output, _ = await process.communicate(stdin.encode())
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
            if _may_build(settings)
            else " A package that must be built needs the operator's --allow-build-scripts."
        )
        raise InvalidInput(
            "The install failed. Check the names and versions, and that the registry is "
            f"reachable.{builds} {installer} said:\n{said[-SHOWN_ERROR_CHARACTERS:]}"
        )
    return output.decode(errors="replace")


def _may_build(settings: SandboxSettings) -> bool:
    return current_rights(Rights.of_sandbox(settings)).allow_build_scripts


@asynccontextmanager
async def _staged(folder: Path, draft: Path) -> AsyncIterator[None]:
    """Makes an install atomic: the block changes `draft`, which then replaces `folder`.

    `draft` starts as hard links to the folder's files, so those may be replaced but not rewritten.
    The caller must keep other installs out.
    """
    previous = folder.with_name(f".{folder.name}.previous")
    try:
        await _in_thread(_copy, folder, draft, previous)
        yield
        # There is no await between the renames, so only this process's death can part them.
        with suppress(FileNotFoundError):
            folder.rename(previous)
        draft.rename(folder)
    finally:
        await _in_thread(remove_trees, draft, previous)


def _copy(folder: Path, draft: Path, previous: Path) -> None:
    with suppress(OSError):  # This works only if the folder is missing or empty.
        previous.rename(folder)
    remove_trees(draft, previous)
    if folder.exists():
        shutil.copytree(folder, draft, symlinks=True, copy_function=os.link)
    draft.mkdir(parents=True, exist_ok=True)


async def _in_thread(work: Callable[..., None], *paths: Path) -> None:
    """Runs `work` in a thread. A cancel waits for it, so that it can't overlap the next install."""
    task = asyncio.create_task(asyncio.to_thread(work, *paths))
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
