"""The wheel, as a stranger installs it: another user, outside the checkout, no bubblewrap."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from uv import find_uv_bin

from runwright.sandbox.jails.scratch import remove_trees
from runwright.sandbox.notebook.compiler import ESBUILD
from runwright.settings import load_settings
from tests.support.server import run_cli
from tests.support.users import CHECKOUT, NOBODY, as_ordinary_user

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="no Node")

NOTEBOOK = """\
<!-- srcbook:{"language":"python"} -->
# Trois langues
###### a.py
```python
print("é", 1)
```
###### b.ts
```typescript
console.log("é", 2 as number)
```
###### c.js
```javascript
console.log("é", 3)
```
"""


def uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True, cwd=CHECKOUT)


@pytest.fixture(scope="module")
def place():
    with tempfile.TemporaryDirectory(suffix=" é") as name:
        folder = Path(name)
        uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder)
        uv("venv", "--python", sys.executable, folder / "venv")
        wheel = next(folder.glob("*.whl"))
        uv("pip", "install", "--python", folder / "venv", "-c", "constraints.txt", wheel)
        # The other user may not be able to reach npm, so it gets the esbuild that we have.
        (folder / "notebook é.src.md").write_text(NOTEBOOK)
        assert run_cli(folder / "first", "run", folder / "notebook é.src.md").returncode == 0
        shutil.copytree(load_settings().cache_dir / ESBUILD, folder / "cache" / ESBUILD)
        if os.geteuid() == 0:
            for path in (folder, folder / "cache"):
                os.chown(path, NOBODY, NOBODY)
        yield folder
        remove_trees(*folder.iterdir())


def as_stranger(place, *arguments):
    variables = {
        "HOME": place,
        "LANG": "C",
        "PATH": "/nowhere",
        "RUNWRIGHT_CACHE_DIR": place / "cache",
        "RUNWRIGHT_SANDBOX": "landlock" if sys.platform == "linux" else "auto",
    }
    if Path(node := shutil.which("node")).parent != Path("/usr/bin"):
        variables["RUNWRIGHT_NODE"] = node
    assignments = [f"{name}={value}" for name, value in variables.items()]
    command = ["env", "-i", *assignments, place / "venv/bin/runwright", *arguments]
    return [str(word) for word in (as_ordinary_user(command) if os.geteuid() == 0 else command)]


def test_the_wheel_holds_every_source_file(place):
    packed = set(zipfile.ZipFile(next(place.glob("*.whl"))).namelist())
    files = [path for path in (CHECKOUT / "src").rglob("*") if path.is_file()]
    sources = {str(path.relative_to(CHECKOUT / "src")) for path in files if path.suffix != ".pyc"}
    assert sources - packed == set()


def test_run_works_in_three_languages(place):
    command = as_stranger(place, "run", "notebook é.src.md")
    ran = subprocess.run(command, cwd=place, capture_output=True, encoding="utf-8")
    assert (ran.returncode, ran.stdout) == (0, "é 1\né 2\né 3\n"), ran.stderr


@pytest.mark.anyio
async def test_serve_answers_a_client_with_a_bare_path(place):
    program, *arguments = as_stranger(place, "serve")
    async with Client(StdioServerParameters(command=program, args=arguments, cwd=place)) as client:
        result = await client.call_tool("code_run", {"code": "return 6 * 7"})
    assert json.loads(result.content[0].text)["result"] == 42
