"""Runs the programs that the manual shows, and those that the last release's manual showed."""

import functools
import importlib
import inspect
import json
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from runwright import AsyncRunwright
from runwright.api.notebooks import NotebookHandle
from runwright.cli.flags import split_settings
from tests.release.reference import DOCS, PAGES, commands, public_names
from tests.release.tutorial import follow_tutorial
from tests.support.server import environment

ROOT = DOCS.parent
PAGE_FILES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
RELEASED = max(Path(__file__).with_name("manuals").iterdir())
TAKEBRIDGE = {"present": "docs/moving.md", "released": "docs/from-takebridge.md"}


@functools.cache
def manual(which):
    """The text of each page, by its path."""
    if which == "present":
        return {str(page.relative_to(ROOT)): page.read_text() for page in PAGE_FILES}
    with tarfile.open(RELEASED) as archive:
        pages = [name for name in archive.getnames() if re.fullmatch(r"(docs/)?[\w-]+\.md", name)]
        return {name: archive.extractfile(name).read().decode() for name in pages}


def snippets(which, *languages):
    """A snippet that needs a real account has the comment `not run` before it."""
    for page, text in manual(which).items():
        tokens = MarkdownIt().parse(text)
        for before, token in zip([tokens[0], *tokens], tokens, strict=False):
            if token.type == "fence" and token.info in languages:
                runs = "<!-- not run" not in before.content
                yield pytest.param(token.content, runs, id=f"{which}-{page}:{token.map[0] + 1}")


def python_snippets():
    """Those of both manuals, each once."""
    both = [*snippets("released", "python"), *snippets("present", "python")]
    return list({each.values: each for each in both}.values())


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_generated_pages_match_the_code(path):
    assert path.read_text() == PAGES[path](), "run `make reference`"


@pytest.mark.parametrize(("code", "runs"), python_snippets())
def test_python_snippets_run(code, runs, tmp_path, home, request):
    """One that only the released manual shows is given the changelog's upgrade step."""
    upgrade = {"confirm": "off"} if request.node.callspec.id.startswith("released") else {}
    if not runs:
        compile(code, "snippet", "exec", flags=0x2000)  # Top-level await is allowed.
        for line in re.findall(r"^from (?:runwright|mcp_agent)\b.* import .*", code, re.M):
            exec(line, {})
        return
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (script := tmp_path / "snippet.py").write_text(code)
    ran = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env=environment(home, **upgrade),
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    for promised in re.findall(r"print\(.*\)  # (.+)", code):
        assert promised in ran.stdout


@pytest.mark.anyio
@pytest.mark.timeout(600)
@pytest.mark.parametrize("which", ["present", "released"])
async def test_the_tutorial(which, tmp_path):
    await follow_tutorial(manual(which)["docs/tutorial.md"], tmp_path)


def test_json_snippets_parse():
    for snippet in snippets("present", "json"):
        assert json.loads(snippet.values[0]), snippet.id


@pytest.mark.parametrize("which", ["present", "released"])
def test_shell_snippets_use_real_commands_and_flags(which):
    known = dict(commands())
    script = "".join(snippet.values[0] for snippet in snippets(which, "sh", "bash", "console"))
    lines = re.findall(r"(?:^|[/(]|\| )runwright ([^|>)\n]*)", script.replace("\\\n", " "), re.M)
    assert len(lines) > 20
    for line in lines:
        _, words = split_settings(shlex.split(line, comments=True))
        command = known.get(f"runwright {' '.join(words[:2])}") or known[f"runwright {words[0]}"]
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= flags, line


def names_in_released_reference(text):
    """Reads 0.2.0's tables, and gives what they name in the form of `public_names`."""
    names, tool = set(), ""
    for line in text.splitlines():
        if line.startswith("#"):
            tool = line.strip("# `") + " " if line.startswith("### ") else ""
        elif line.startswith("Gives "):
            names |= {(f"{tool}gives", name) for name in re.findall(r"`(.+?)`", line)}
        elif line.startswith("| `"):
            first, second = line.split(" | ")[:2]
            owner = tool + first.strip("| `")
            names |= {(owner, name) for name in ["", *re.findall(r"`(.+?)`", second)]}
    return names


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_released_reference_still_holds(path):
    released = names_in_released_reference(manual("released")[f"docs/{path.name}"])
    assert len(released) > 200
    assert released - public_names() == set()
    page = PAGES[path]()
    assert {name for _, name in released if name not in page} == set()


@pytest.mark.parametrize("which", ["present", "released"])
def test_the_python_api_has_the_methods_and_parameters_that_are_shown(which, home):
    client, checked = AsyncRunwright(home=home), 0
    for section in manual(which)["docs/python-api.md"].split("\n## `client.")[1:]:
        areas = re.findall(r"client\.(\w+)", "client." + section.partition("\n")[0])
        owners = [*(getattr(client, area) for area in areas), NotebookHandle]
        first_cells = "".join(re.findall(r"^\| (`.*?) \|", section, re.M))
        for name, parameters in re.findall(r"`(?:\w+\.)?(\w+)\((.*?)\)`", first_cells):
            shown = re.findall(r"(?:^|, )\**(\w+)", parameters)
            methods = [getattr(owner, name) for owner in owners if hasattr(owner, name)]
            taken = [[p for p in inspect.signature(m).parameters if p != "self"] for m in methods]
            assert shown in [[each for each in own if each in shown] for own in taken], name
            checked += 1
    assert checked > 70


@pytest.mark.parametrize("which", ["present", "released"])
def test_mcp_agent_has_the_names_that_are_shown(which):
    page = manual(which)[TAKEBRIDGE[which]]
    rows = re.findall(r"^\| `(mcp_agent[\w.]*)`.*? \| `(\w+)", page, re.M)
    assert len(rows) > 8
    for module, name in rows:
        assert hasattr(importlib.import_module(module), name)


@pytest.mark.parametrize("page", [*PAGE_FILES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", page.read_text())  # A link inside code is only an example.
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
