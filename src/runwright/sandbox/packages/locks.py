"""Resolves packages to exact versions, so that every later install gives the same ones."""

import asyncio
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from runwright.json_values import JsonObject
from runwright.sandbox.package_names import node_package, python_requirement
from runwright.sandbox.packages import install
from runwright.sandbox.python import UserPython
from runwright.settings.sandbox import SandboxSettings

NpmLock = JsonObject
"""The content of a `package-lock.json`."""

# Only pins are kept from uv's output, since an operator's uv.toml can add index URLs to it.
PIN = re.compile(r"^[\w.-]+==[\w.!+]+", re.MULTILINE | re.ASCII)
# These undo what a uv.toml may say about the form of the output.
PLAIN_PINS = ("--strip-extras", "--no-universal")
NPM_LOCK_ONLY = (
    *("--package-lock", "--package-lock-only", "--lockfile-version=3"),
    *("--omit-lockfile-registry-resolved", "--prefer-online"),
)
HTTP_CREDENTIALS = re.compile(r'(https?://)[^/\s@"]+@')
NPM_TAG = re.compile(r"[A-Za-z][\w.-]*", re.ASCII)
NPM_SECTIONS = ("dependencies", "optionalDependencies", "peerDependencies")


async def lock_python(
    settings: SandboxSettings,
    requirements: Sequence[str],
    python: UserPython | None,
    preferred: Sequence[str],
) -> list[str]:
    """Returns `name==version` for the requirements and their dependencies.

    The versions in `preferred` are kept where they fit.
    """
    wanted = "".join(f"{python_requirement(text)}\n" for text in requirements)
    with tempfile.TemporaryDirectory() as folder:
        (output := Path(folder, "pins.txt")).write_text("\n".join(preferred), "utf-8")
        # Without preferences, the newest versions are wanted, and not those of a cached listing.
        arguments = ["--output-file", str(output), *([] if preferred else ["--upgrade"]), "-"]
        await install.run_uv(settings, python, "compile", [*PLAIN_PINS, *arguments], wanted)
        return sorted(PIN.findall(output.read_text("utf-8")))


async def lock_node(
    settings: SandboxSettings, packages: Sequence[str], preferred: NpmLock
) -> NpmLock:
    """Returns npm's lock for the packages, without URLs. It keeps `preferred` where that fits."""
    ranges = {each.name: each.range or "*" for each in map(node_package, packages)}
    with tempfile.TemporaryDirectory() as folder:
        _write_project(root := Path(folder), ranges, preferred)
        await install.run_npm(settings, root, ["install", *NPM_LOCK_ONLY])
        text = await asyncio.to_thread((root / "package-lock.json").read_text, "utf-8")
    lock: NpmLock = json.loads(HTTP_CREDENTIALS.sub(r"\1", text))
    # Without an address, npm can't tell that a version was a tag's, and would look it up again.
    for entry in lock["packages"].values():
        for section in (entry.get(key, {}) for key in NPM_SECTIONS):
            section.update({name: "*" for name in section if NPM_TAG.fullmatch(section[name])})
    return lock


async def install_node_lock(settings: SandboxSettings, lock: NpmLock, root: Path) -> None:
    """Installs exactly what is locked into `root/node_modules`."""
    _write_project(root, lock["packages"][""]["dependencies"], lock)
    await install.run_npm(settings, root, ["ci"])


def node_versions(lock: NpmLock) -> list[str]:
    """Gives `name@version` for each package in the lock."""
    entries = ((path.rpartition("node_modules/")[2], of) for path, of in lock["packages"].items())
    return sorted({f"{name}@{entry.get('version')}" for name, entry in entries if name})


def _write_project(root: Path, ranges: dict[str, str], lock: NpmLock) -> None:
    root.mkdir(parents=True, exist_ok=True)
    (root / "package.json").write_text(json.dumps({"name": "tool", "dependencies": ranges}))
    if lock:
        (root / "package-lock.json").write_text(json.dumps(lock))
