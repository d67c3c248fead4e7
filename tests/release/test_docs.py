import json
import re
import shlex
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from runwright.cli.flags import split_settings
from tests.release.reference import DOCS, PAGES
from tests.release.surface import commands
from tests.support.server import environment

ROOT = DOCS.parent
MANUAL = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def snippets(*languages):
    """A snippet that needs a real account has the comment `not run` before it."""
    for page in MANUAL:
        tokens = MarkdownIt().parse(page.read_text())
        for before, token in zip([tokens[0], *tokens], tokens, strict=False):
            if token.type == "fence" and token.info in languages:
                runs = "<!-- not run" not in before.content
                yield pytest.param(token.content, runs, id=f"{page.name}:{token.map[0] + 1}")


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_generated_pages_match_the_code(path):
    assert path.read_text() == PAGES[path](), "run `make reference`"


@pytest.mark.parametrize(("code", "runs"), list(snippets("python")))
def test_python_snippets_run(code, runs, tmp_path, home):
    if not runs:
        compile(code, "snippet", "exec", flags=0x2000)  # Top-level await is allowed.
        return
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (script := tmp_path / "snippet.py").write_text(code)
    ran = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env=environment(home),
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    for promised in re.findall(r"print\(.*\)  # (.+)", code):
        assert promised in ran.stdout


def test_json_snippets_parse():
    for snippet in snippets("json"):
        assert json.loads(snippet.values[0]), snippet.id


def test_shell_snippets_use_real_commands_and_flags():
    known = dict(commands())
    script = "".join(snippet.values[0] for snippet in snippets("sh", "bash", "console"))
    lines = re.findall(r"(?:^|[/(]|\| )runwright ([^|>)\n]*)", script.replace("\\\n", " "), re.M)
    assert len(lines) > 20
    for line in lines:
        _, words = split_settings(shlex.split(line, comments=True))
        command = known.get(f"runwright {' '.join(words[:2])}") or known[f"runwright {words[0]}"]
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= flags, line


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
