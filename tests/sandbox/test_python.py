import asyncio
import base64
import io
import uuid

import pytest
from PIL import Image

from runwright import InvalidInput
from runwright.sandbox.broker import Broker
from runwright.sandbox.output import Output
from tests.support.timing import skip_ahead

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def run(sandbox):
    def run(source, broker=None, **options):
        return sandbox.run_python("shared", source, broker=broker or Broker("me"), **options)

    return run


async def test_variables_last_and_the_last_expression_is_the_value(run):
    await run("import asyncio\nx = await asyncio.sleep(0, 20)")
    result = await run("print('é'); x + 1")
    assert (result.stdout, result.value, result.exit_code) == ("é\n", "21", 0)
    assert (await run("x;")).value is None
    assert (await run("asyncio.run(asyncio.sleep(0, 5))")).value == "5"


async def test_output_of_children_and_c_code_comes_in_order(run):
    source = (
        "import ctypes, os\nprint(1, end='')\n!echo 2\nctypes.CDLL(None).printf(b'3')\nprint(4)"
    )
    assert (await run(source)).stdout == "12\n34\n"


async def test_magics_work(run):
    assert "Wall time" in (await run("%time sum(range(9))")).stdout
    assert (await run("%%bash\necho $((6*7))")).stdout == "42\n"
    assert (await run("!python -c 'print(6*7)'")).stdout == "42\n"
    assert "print" in (await run("get_ipython().Completer.global_matches('prin')")).value
    assert (await run("pwd")).value.endswith("work'")
    assert "line 4" in (await run("\n\n!true\n1 / 0")).stderr
    assert (await run("\n%%bash\necho 1")).stdout == "1\n"
    assert "Return the number of items" in (await run("len?")).displays[0].data["text/plain"]


async def test_an_exception_gives_a_plain_traceback_of_the_cell(run):
    result = await run("a = 1\nraise KeyError('k')", name="sums.py")
    assert result.stderr.splitlines() == [
        "Traceback (most recent call last):",
        '  File "sums.py", line 2, in <module>',
        "    raise KeyError('k')",
        "KeyError: 'k'",
    ]
    assert (result.exit_code, result.error.name) == (1, "KeyError")
    for broken in ("if 1:\n  a = 1\nx = )", "if 1:\n  a = 1\n b = 2", "a = 1\nb = 2\nreturn 3"):
        assert (await run(broken, name="b.py")).stderr.startswith('  File "b.py", line 3')
    assert (await run("import no_such.package")).error.missing_module == "no_such"
    assert (await run("open('no such file')")).error.missing_file == "no such file"
    assert 'File "c.py", line 1' in (await run("eval(')')", name="c.py")).stderr


@pytest.mark.parametrize(("source", "code"), [("sys.exit(3)", 3), ("sys.exit()", 0), ("exit()", 0)])
async def test_exit_ends_the_cell_not_the_kernel(run, source, code):
    result = await run(f"import sys\n{source}\nprint('after')")
    assert (result.exit_code, result.restored, result.stdout) == (code, False, "")
    assert result.exited and not (await run("pass")).exited


@pytest.mark.parametrize(
    ("ending", "code", "restored"),
    [
        ("while True: pass", 124, False),
        ("await asyncio.sleep(99)", 124, False),
        ("!sleep 99", 124, False),
        ("sum(itertools.count())", 124, True),
        ("ctypes.string_at(0)", 139, True),
        ("os._exit(7)", 7, True),
        ("os.write(3, b'junk\\n'); time.sleep(9)", 137, True),
    ],
)
async def test_variables_outlive_a_cell_that_ends_badly(run, ending, code, restored, monkeypatch):
    if not restored:  # A kernel that is slow to take the interrupt would be killed.
        monkeypatch.setattr("runwright.sandbox.protocol.process.INTERRUPT_TIMEOUT_SECONDS", 60)
    mark = uuid.uuid4().int
    await run(f"import asyncio, ctypes, itertools, os, time\nmark = {mark}")
    result = await run(f"print('so far')\n{ending}", timeout=0.7 if code == 124 else 30)
    assert (result.exit_code, result.restored, result.stdout) == (code, restored, "so far\n")
    assert (await run("await asyncio.sleep(0, mark)")).value == str(mark)


async def test_a_waiting_cell_and_a_running_cell_can_each_be_stopped(run):
    stop_first, stop_second, output = asyncio.Event(), asyncio.Event(), Output(1000)
    endless = "import time; print('on'); time.sleep(99)"
    first = asyncio.create_task(run(endless, stop=stop_first, output=output))
    second = asyncio.create_task(run("print('ran')", stop=stop_second))
    while output.stdout.text() != "on\n":
        await asyncio.sleep(0.01)
    stop_second.set()
    assert ((await second).stopped, (await second).stdout, first.done()) == (True, "", False)
    stop_first.set()
    assert ((await first).exit_code, (await first).stdout) == (130, "on\n")


async def test_cancelling_the_caller_ends_the_cell(run):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run("while True: pass", timeout=600), 0.3)
    assert (await run("1")).value == "1"


async def test_a_task_goes_on_between_cells(run):
    await run(
        "import asyncio\nticks = []\nasync def tick():\n"
        "    await asyncio.sleep(0.05); ticks.append(1)\n"
        "task = asyncio.create_task(tick())\nawait asyncio.sleep(0)"
    )
    async with asyncio.timeout(20):
        while (await run("ticks")).value != "[1]":
            await asyncio.sleep(0.05)


async def test_a_flood_keeps_its_head_and_tail(run):
    result = await run("print('head' + 'x' * 5_000_000 + 'tail')", output=Output(2000))
    assert result.truncated and len(result.stdout) < 2100
    assert result.stdout.startswith("head") and result.stdout.endswith("tail\n")


async def test_a_large_plot_comes_as_a_modest_image(run):
    source = "import matplotlib.pyplot as plt\nprint('a')\nplt.figure(dpi=600); plt.plot([1, 2])\n"
    result = await run(source + "plt.show()\nprint('b')", timeout=120)
    (plot,) = result.displays
    image = Image.open(io.BytesIO(base64.b64decode(plot.data["image/png"])))
    assert (max(image.size), plot.stdout_offset) == (1568, 2)


async def test_files_can_be_copied_and_imported_in_the_work_folder(run):
    source = "import shutil\nopen('a.py', 'w').write('n = 5')\nshutil.copy2('a.py', 'kernel.py')\n"
    assert (await run(source + "import kernel; kernel.n")).value == "5"


async def test_an_install_is_asked_of_the_host_and_does_not_use_up_the_time(run):
    async def install(packages):
        if packages == ["bad"]:
            raise InvalidInput("No such package.")
        skip_ahead(60)
        await asyncio.sleep(0.6)  # The limit is looked at twice meanwhile.
        return f"got {packages}"

    broker = Broker("me", install=install)
    result = await run("%pip install -q six 'a>=1'", broker, timeout=60)
    assert (result.stdout, result.exit_code) == ("got ['six', 'a>=1']\n", 0)
    refused = await run("!pip install bad", broker)
    assert refused.exit_code == 1 and "No such package." in refused.stderr


async def test_a_requirements_file_gives_its_names(run):
    async def install(packages):
        return str(packages)

    files = {
        "r.txt": "\ufeff# pins\r\nsix==1 \\\r\n  --hash=sha256:0\r\n\r\n-r more.txt\r\n",
        "more.txt": "a>=1 ; python_version > '3'  # why",
        "loop.txt": "-r loop.txt",
    }
    await run(f"for name, text in {files!r}.items(): open(name, 'wb').write(text.encode())")
    broker = Broker("me", install=install)
    result = await run("%pip install -qU -r r.txt b", broker)
    installed, warning = result.stdout.splitlines()
    assert installed == str(["six==1", "a>=1 ; python_version > '3'", "b"])
    assert warning.startswith("-U upgrades nothing")
    assert "includes itself" in (await run("%pip install -r loop.txt", broker)).stderr
    missing = await run("!pip install -r none.txt", broker)
    assert "none.txt can't be read" in missing.stderr
