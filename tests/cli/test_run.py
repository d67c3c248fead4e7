import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from tests.support.server import RUNWRIGHT, environment, run_cli, run_cli_here

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def failing(tmp_path):
    stale = new_output("stream", text="stale")
    cells = [
        new_code_cell("size, name = 1, 'a'", metadata={"tags": ["parameters"]}),
        new_code_cell("print(size + 1, name)"),
        new_code_cell("1 / 0"),
        new_code_cell("print('señal')", outputs=[stale]),
    ]
    path = tmp_path / "mi cuaderno é.IPYNB"
    nbformat.write(new_notebook(cells=cells), path)
    return path


def test_it_stops_at_a_failure_and_saves_what_ran(home, failing, tmp_path):
    before, saved = failing.read_bytes(), tmp_path / "out.ipynb"
    ran = run_cli(home, "run", failing, "--output", saved)
    assert (ran.returncode, ran.stdout) == (1, "2 a\n")
    assert "[3/4] cell3.py" in ran.stderr
    assert "ZeroDivisionError" in ran.stderr
    assert [len(cell.outputs) for cell in nbformat.read(saved, 4).cells] == [0, 1, 1, 0]
    assert failing.read_bytes() == before
    assert list((home / "notebooks").iterdir()) == []


def run_cells(home, tmp_path, cells, *flags, **settings):
    """Runs sources or cells as an .ipynb. Gives the finished process, and the saved cells."""
    path, saved = tmp_path / "in.ipynb", tmp_path / "out.ipynb"
    cells = [new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    nbformat.write(new_notebook(cells=cells), path)
    ran = run_cli(home, "run", path, "--output", saved, *flags, **settings)
    return ran, nbformat.read(saved, 4).cells


def tagged(tag, source, **fields):
    return new_code_cell(source, metadata={"tags": [tag]}, **fields)


def test_tags_skip_a_cell_or_expect_its_exception(home, tmp_path):
    kept = new_output("stream", text="from an earlier day")
    cells = [
        tagged("skip-execution", "print('RAN')", outputs=[kept]),
        tagged("raises-exception", "1 / 0"),
        " ",
        tagged("raises-exception", "print('fine')"),
    ]
    ran, saved = run_cells(home, tmp_path, cells, "--json")
    report = json.loads(ran.stdout)
    assert (ran.returncode, report["success"], report["failedCellId"]) == (0, True, None)
    assert [cell["exitCode"] for cell in report["cells"]] == [1, 0, 0]
    assert [cell.execution_count for cell in saved] == [None, 1, None, 2]
    assert (saved[0].outputs, saved[1].outputs[0].ename) == ([kept], "ZeroDivisionError")


def test_a_timeout_is_not_an_expected_exception(home, tmp_path):
    cells = [tagged("raises-exception", "import time; time.sleep(600)"), "print('RAN')"]
    ran, _ = run_cells(home, tmp_path, cells, cell_timeout=1)
    assert (ran.returncode, ran.stdout) == (1, "")


def test_output_is_printed_while_the_cell_runs(home, tmp_path):
    source = (
        "import os, sys, time\nprint('out'); print('err', file=sys.stderr)\n"
        "while not os.path.exists('go'): time.sleep(0.01)\nprint('end')"
    )
    nbformat.write(new_notebook(cells=[new_code_cell(source)]), tmp_path / "a.ipynb")
    (work := tmp_path / "work").mkdir()
    command = [*RUNWRIGHT, "run", tmp_path / "a.ipynb", "--workdir", work, "--cell-timeout", "200"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(home), **pipes) as process:
        assert process.stdout.readline() == "out\n"
        assert [process.stderr.readline() for _ in range(2)] == ["[1/1] cell1.py\n", "err\n"]
        (work / "go").touch()
        assert (process.stdout.read(), process.stderr.read(), process.wait()) == ("end\n", "", 0)


def test_json_parameters_and_allowed_errors(home, failing):
    flags = ["--json", "--allow-errors", "--param", "size=41", "-p", "name='); x=\"é"]
    ran = run_cli(home, "run", failing, *flags, env={"LANG": "C"})
    report = json.loads(ran.stdout)
    assert (ran.returncode, report["success"]) == (0, False)
    assert [(cell["stdout"], cell["exitCode"]) for cell in report["cells"][2:]] == [
        ("42 '); x=\"é\n", 0),
        ("", 1),
        ("señal\n", 0),
    ]
    assert all(cell["executionTime"] > 0 for cell in report["cells"])


def test_output_is_utf8_in_any_locale(home, failing):
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert run_cli(home, "run", failing, "--allow-errors", env=ascii_only).stdout == "2 a\nseñal\n"


def test_parameters_of_scripts_and_the_bar_on_a_terminal(home, tmp_path):
    notebook = tmp_path / "a.src.md"
    notebook.write_text(
        '<!-- srcbook:{"language":"typescript"} -->\n# A\n'
        "###### parameters.ts\n```\nexport const size = 1, name = 'a'\n```\n"
        "###### use.ts\n```\nimport { size, name } from './parameters.ts'\n"
        "console.log(size, name)\n```\n"
    )
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*RUNWRIGHT, "run", notebook, "--param", "size=[2]"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=environment(home, {"TERM": "xterm"}),
    ) as process:
        os.close(terminal)
        shown = b""
        try:
            while chunk := os.read(screen, 4096):
                shown += chunk
        except OSError:  # Linux's way to say that the other side has closed.
            pass
        os.close(screen)
        assert process.stdout.read() == b"[ 2 ] a\n"
    assert b"use.ts" in shown
    assert b"2/3" in shown


def test_a_background_cell_serves_the_cells_after_it(home, tmp_path):
    notebook = tmp_path / "a.src.md"
    notebook.write_text(
        '<!-- srcbook:{"language":"javascript"} -->\n# A\n'
        "###### server.js\n```\nimport fs from 'fs'\nconsole.log('serving')\n"
        "setInterval(() => fs.writeFileSync('up', ''), 10)\n```\n"
        "###### client.js\n```\nimport fs from 'fs'\n"
        "while (!fs.existsSync('up')) await new Promise((wake) => setTimeout(wake, 10))\n"
        "console.log('served')\n```\n"
    )
    ran = run_cli(home, "run", notebook, "--background", "server.js", background_wait=0.1)
    assert (ran.returncode, ran.stdout) == (0, "served\nserving\n")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--param", "a b=1"], "can't name a parameter"),
        (["--output", "a.txt"], "end the name"),
        (["--background", "cell2.py"], "can't run in the background"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(home, failing, flags, cause):
    ran = run_cli_here(home, "run", failing, *flags)
    assert (ran.returncode, ran.stdout) == (2, "")
    assert cause in ran.stderr


@pytest.mark.parametrize(
    ("node", "expected"), [(None, "coffee sells best"), ("/no/node", "Install Node")]
)
def test_the_demo(home, node, expected):
    demo = [sys.executable, EXAMPLES / "demo.py"]
    shown = subprocess.check_output(demo, env=environment(home, node=node), text=True)
    assert expected in shown
    assert "Writing outside was refused" in shown
