"""`--disk-limit` ends code that writes too much, and leaves a way to free the room."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from runwright import AsyncRunwright, LimitExceeded
from runwright.sandbox.jails.scratch import remove_trees
from tests.support.server import eventually
from tests.support.users import NOBODY, as_ordinary_user

pytestmark = pytest.mark.anyio

WRITE = "import os\nopen({!r}, 'wb').write(os.urandom({} * 2**20));"
FOREVER = """import itertools, os, time
for n in itertools.count():
    open(f'{}/{{n}}', 'wb').write(os.urandom(2**19))
    time.sleep(0.02)
"""


@pytest.fixture(scope="module")
async def client(tmp_path_factory):
    async with AsyncRunwright(home=tmp_path_factory.mktemp("home"), disk_limit="4MiB") as client:
        yield client


async def test_a_cell_that_goes_on_writing_is_ended_and_the_next_can_delete(client):
    book = await client.notebooks.create("a")
    await book.run("import os, tempfile; kept = 7; temp = tempfile.gettempdir()")
    for folder in (".", "{temp}"):
        ended = await book.run(FOREVER.format(folder), timeout=120)
        assert (ended.exit_code, ended.timed_out, ended.stopped) == (1, False, False)
        assert "--disk-limit" in ended.stderr
        with pytest.raises(LimitExceeded, match="--disk-limit"):
            await book.install(["six"])
        freed = await book.run(f"!rm {folder}/[0-9]*\nkept")
        assert (freed.success, freed.value) == (True, "7")
    assert (await book.run(WRITE.format("fits", 3))).success
    with pytest.raises(LimitExceeded, match="--disk-limit"):
        await book.put_file("more", bytes(2 * 2**20))

    for name in "abc":  # Each has ended before any watcher could look.
        assert "--disk-limit" in (await book.run(WRITE.format(name, 2))).stderr
    with pytest.raises(LimitExceeded, match="none runs"):
        await book.run("1")
    for name in "abc":
        await book.put_file(name, b"")
    assert (await book.run("kept")).value == "7"


async def test_a_process_that_writes_between_cells_is_ended(client):
    book = await client.notebooks.create("a")
    script = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
    script += FOREVER.format(".")
    await book.run(f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {script!r}])")
    await book.put_file("go", b"")

    async def has_ended():
        return not client._app.sandbox.is_live(book.id)

    await eventually(has_ended)
    after = await book.run("1")
    assert after.success and "--disk-limit" in after.notice


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows such files")
async def test_a_deleted_file_that_is_still_open_counts(client):
    book = await client.notebooks.create("a")
    await book.run("import os, tempfile; held = tempfile.TemporaryFile()")
    assert "--disk-limit" in (await book.run("held.write(os.urandom(16 * 2**20))")).stderr
    assert (await book.run("held.close()")).success
    assert (await book.run(WRITE.format("fits", 3))).success


HIDE = """
import sys
from runwright import Runwright

with Runwright(home=sys.argv[1], disk_limit="4MiB") as client:
    print(client.notebooks.create("a").run('''import os
os.mkdir("a", 0o300); os.mkdir("a/b", 0o300)
open("a/b/large", "wb").write(os.urandom(16 * 2**20))''').stderr)
"""


def test_a_folder_that_cannot_be_read_counts():
    folder = Path(tempfile.mkdtemp())
    command = [sys.executable, "-c", HIDE, folder / "home"]
    if os.geteuid() == 0:  # Root can read every folder.
        os.chown(folder, NOBODY, NOBODY)
        command = as_ordinary_user(command)
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    try:
        ran = subprocess.run(command, env=environment, capture_output=True, text=True, cwd="/")
    finally:
        remove_trees(folder)
    assert "--disk-limit" in ran.stdout, ran.stderr
