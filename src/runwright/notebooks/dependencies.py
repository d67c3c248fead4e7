"""Reads and extends the cells that list dependencies: `requirements.txt` and `package.json`."""

import json
import re

from packaging.utils import canonicalize_name

from runwright.errors import InvalidInput
from runwright.json_values import JsonObject
from runwright.notebooks.checks import read_object
from runwright.notebooks.model import PACKAGE_JSON, REQUIREMENTS
from runwright.sandbox.package_names import node_package, python_requirement

COMMENT = re.compile(r"(^|\s)#.*")
SECTIONS = ("devDependencies", "dependencies")
# These fields have no effect on what npm installs, or on how a cell runs.
HARMLESS_FIELDS = (
    *("$schema", "//", "name", "version", "description", "keywords", "private", "license"),
    *("author", "contributors", "maintainers", "homepage", "repository", "bugs", "funding"),
    *("main", "module", "types", "files", "bin", "directories", "engines", "packageManager"),
    *("prettier", "eslintConfig", "jest", "browserslist", "publishConfig"),
)
INSTALL_SCRIPT = re.compile(r"(pre|post)?(install|prepare)")
ADVICE_BY_FIELD = {
    "type": 'Write "type": "module", and end the names of CommonJS cells with .cjs or .cts.',
    "scripts": "Remove those that run at an install, and do their work in a cell.",
    "imports": "Remove it, and import cells by their filenames.",
    **dict.fromkeys(
        ("overrides", "resolutions", "pnpm"),
        'Remove it, and list the versions that you need under "dependencies".',
    ),
}


def listed(filename: str, content: str) -> list[str]:
    """Give the packages in a dependency cell, in the form that its installer takes."""
    if filename == REQUIREMENTS:
        return [text for _, text in _requirements(_lines(content))]
    _refuse_ignored_fields(_manifest(content))
    return node_packages(content)


def node_packages(content: str) -> list[str]:
    """Give the packages that a `package.json` lists, without checking its other fields."""
    manifest = _manifest(content)
    ranges = {name: text for key in SECTIONS for name, text in manifest.get(key, {}).items()}
    try:
        return [str(node_package(f"{name}@{text}")) for name, text in ranges.items()]
    except InvalidInput as error:
        raise InvalidInput(f"In {PACKAGE_JSON}: {error}") from None


def extended(filename: str, content: str, packages: list[str]) -> str:
    """Add packages to a dependency cell's text. A bare name leaves a listed version as it is."""
    if filename == REQUIREMENTS:
        return _with_requirements(content, packages)
    manifest = _manifest(content)
    for package in map(node_package, packages):
        sections = (key for key in reversed(SECTIONS) if package.name in manifest.get(key, {}))
        section = manifest.setdefault(next(sections, "dependencies"), {})
        section[package.name] = package.range or section.get(package.name, "")
    return json.dumps(manifest, indent=2, ensure_ascii=False)


def pinned(content: str, versions: list[str]) -> str:
    """Give each package that has no version the range `^INSTALLED`, as npm does."""
    open_names = {text for text in node_packages(content) if not node_package(text).range}
    found = (version.rpartition("@") for version in versions)
    ranges = [f"{name}@^{number}" for name, _, number in found if name in open_names]
    return extended(PACKAGE_JSON, content, ranges)


def _refuse_ignored_fields(manifest: JsonObject) -> None:
    for key, value in manifest.items():
        if not value or key in (*SECTIONS, *HARMLESS_FIELDS) or (key, value) == ("type", "module"):
            continue
        is_scripts = key == "scripts" and isinstance(value, dict)
        if is_scripts and not any(map(INSTALL_SCRIPT.fullmatch, value)):
            continue
        advice = ADVICE_BY_FIELD.get(key, 'Remove it. Packages go under "dependencies".')
        raise InvalidInput(f'runwright doesn\'t follow "{key[:80]}" in {PACKAGE_JSON}. {advice}')


def _lines(content: str) -> list[str]:
    return content.removeprefix("\ufeff").splitlines()


def _requirements(lines: list[str]) -> list[tuple[int, str]]:
    found = []
    for index, line in enumerate(lines):
        if text := COMMENT.sub("", line).strip():
            try:
                found.append((index, str(python_requirement(text))))
            except InvalidInput as error:
                raise InvalidInput(f"In {REQUIREMENTS}, line {index + 1}: {error}") from None
    return found


def _with_requirements(content: str, packages: list[str]) -> str:
    lines = _lines(content)
    places = {
        canonicalize_name(python_requirement(text).name): index
        for index, text in _requirements(lines)
    }
    for requirement in map(python_requirement, packages):
        index = places.setdefault(canonicalize_name(requirement.name), len(lines))
        if index == len(lines):
            lines.append(str(requirement))
        elif str(requirement) != requirement.name:
            comment = COMMENT.search(lines[index])
            lines[index] = f"{requirement}{comment[0] if comment else ''}"
    return "\n".join(lines)


def _manifest(content: str) -> JsonObject:
    manifest = read_object(content, PACKAGE_JSON) if content.strip() else {"type": "module"}
    for key in SECTIONS:
        section: object = manifest.get(key, {})
        if not isinstance(section, dict) or not all(isinstance(v, str) for v in section.values()):
            raise InvalidInput(f'In {PACKAGE_JSON}, write "{key}" like {{"zod": "^4"}}.')
    return manifest
