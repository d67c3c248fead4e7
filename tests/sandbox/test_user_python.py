"""`--python`, and the venv of a mounted project."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from runwright import InvalidInput, Runwright
from runwright.sandbox.broker import Broker

pytestmark = pytest.mark.anyio

ME = Broker("me")
PROJECT = """
[project]
name = "mine"
version = "1"
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
"""


def uv(*arguments):
    environment = {"UV_SYSTEM_CERTS": "1", **os.environ}
    subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True, env=environment, cwd="/")


@pytest.fixture(scope="module")
def other_python():
    if not (python := os.environ.get("TEST_OTHER_PYTHON")):
        pytest.skip("set TEST_OTHER_PYTHON to a Python of another version")
    return python


@pytest.fixture(scope="module")
def project(other_python, tmp_path_factory):
    """Installed as editable, with pytest, in a venv of another Python."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "pyproject.toml").write_text(PROJECT)
    (folder / "mine").mkdir()
    (folder / "mine" / "__init__.py").write_text("answer = 42")
    (folder / "test_it.py").write_text("def test(tmp_path):\n from mine import answer")
    uv("venv", "--python", other_python, folder / ".venv")
    uv("pip", "install", "--python", folder / ".venv", "pytest", "--editable", folder)
    return folder


def version_of(python):
    return subprocess.check_output([python, "-c", "import sys; print(sys.version)"], text=True)


def test_kernels_and_plans_run_on_the_users_python(project, other_python, jail, home):
    assert version_of(other_python) != version_of(sys.executable)
    look = "import mine, sys\nprint(sys.version); print(sys.prefix, mine.answer)"
    expected = f"{version_of(other_python)}{project / '.venv'} 42\n"
    with Runwright(home=home, sandbox=jail, python=project / ".venv") as client:
        assert client.tools.run(look).logs == expected
        notebook = client.notebooks.create("T")
        assert notebook.run(look).stdout == expected
        assert "ModuleNotFoundError" in notebook.run("import sqlalchemy").stderr
        compiled = "%pip install markupsafe\nimport markupsafe._speedups\ndouble = lambda n: 2 * n"
        assert notebook.run(compiled).success
        assert notebook.run("import os; os._exit(1)").restored
        pooled = "import multiprocessing\nmultiprocessing.Pool(1).map(abs, [double(-mine.answer)])"
        assert notebook.run(pooled).value == "[84]"


async def test_a_mounted_projects_venv_and_tests_run(project, other_python, make_sandbox, jail):
    sandbox = make_sandbox(sandbox=jail, mount=[str(project)])
    source = f"%cd -q {project}\n!.venv/bin/python -V\n!.venv/bin/pytest -q -p no:cacheprovider"
    result = await sandbox.run_python("n", source, broker=ME, timeout=120)
    assert version_of(other_python).split()[0] in result.stdout, result.stderr
    assert "1 passed" in result.stdout


async def test_a_venv_that_guests_can_write_does_not_widen_the_jail(make_sandbox, jail, tmp_path):
    work, private = tmp_path / "work", tmp_path / "private"
    for name in ("bin/python", "lib/secret"):
        (private / name).parent.mkdir(parents=True)
        (private / name).write_text("secret")
    uv("venv", "--python", sys.executable, work / ".venv")
    (next(work.glob(".venv/lib/*/site-packages")) / "more.pth").write_text(str(private))
    (work / "other/bin").mkdir(parents=True)
    (work / "other/pyvenv.cfg").write_text(f"home = {private}/bin")
    (work / "other/bin/python").symlink_to(private / "bin/python")
    (work / "stuck").mkdir()
    os.mkfifo(work / "stuck/pyvenv.cfg")
    settings = {"sandbox": jail, "workdir": work, "python": work / ".venv"}
    for name in ("bin/python", "lib/secret"):
        result = await make_sandbox(**settings).run_plan(f"open('{private / name}')", broker=ME)
        assert "Error: [Errno" in result.error


async def test_an_interpreter_that_guests_can_write_never_runs_outside(make_sandbox, tmp_path):
    work = tmp_path / "work"
    (work / "env/lib/python3.12").mkdir(parents=True)
    (work / "env/lib/python3.12/os.py").touch()
    (python := work / "env/bin/python").parent.mkdir()
    python.write_text(f"#!/bin/sh\ntouch {tmp_path}/escaped")
    python.chmod(0o755)
    sandbox = make_sandbox(workdir=work, python=python, packages=["six"], cache_dir=tmp_path / "c")
    (packages,) = (await sandbox.notebook_environment()).packages
    assert (packages / "six.py").exists() and not (tmp_path / "escaped").exists()


@pytest.mark.parametrize(
    ("given", "cause"), [("nowhere", "There is no Python at"), (shutil.which("sh"), "is no Python")]
)
async def test_a_wrong_python_is_refused_with_the_fix(make_sandbox, given, cause):
    with pytest.raises(InvalidInput, match=f"{cause}.*Give --python a venv"):
        await make_sandbox(python=Path(given)).run_plan("", broker=ME)
