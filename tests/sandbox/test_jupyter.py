"""What a Jupyter kernel and nbclient would do with a cell."""

import pytest

from runwright.sandbox.broker import Broker
from runwright.sandbox.output import Output

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def run(sandbox):
    def run(source, **options):
        return sandbox.run_python("shared", source, broker=Broker("me"), timeout=120, **options)

    return run


def texts(displays):
    return [each.data["text/plain"] for each in displays]


@pytest.mark.parametrize("magic", ["%%capture", "%%time", "%%capture\n%%time", "%%timeit -n1 -r1"])
async def test_an_error_under_a_magic_fails_the_cell(run, magic):
    result = await run(f"{magic}\n1 / 0")
    assert result.error.name == "ZeroDivisionError" and "ZeroDivisionError" in result.stderr
    assert (await run("%tb")).exit_code == 0


async def test_a_script_that_fails_under_run_fails_the_cell(run):
    await run("%%writefile bad.py\nraise KeyError")
    assert (await run("%run bad.py")).error.name == "KeyError"
    shown = await run("try: 1 / 0\nexcept Exception: get_ipython().showtraceback()")
    assert shown.exit_code == 0 and "ZeroDivisionError" in shown.stderr


async def test_output_can_be_cleared(run):
    await run("import sys\nfrom IPython.display import clear_output")
    frames = "for n in range(99): clear_output({}); print(n); display(n); print(n, file=sys.stderr)"
    for wait in ("", "wait=True"):
        result = await run(frames.format(wait), output=Output(4000))
        assert (result.stdout, texts(result.displays), result.stderr) == ("98\n", ["98"], "98\n")
        assert not result.truncated
    assert (await run("print('stays'); clear_output(wait=True)")).stdout == "stays\n"


async def test_a_display_can_be_updated_also_from_a_later_cell(run):
    source = "handle = display(0, display_id='a')\nfor n in range(99): handle.update(n)"
    result = await run(source, output=Output(4000))
    assert texts(result.displays) == ["98"] and not result.truncated
    later = await run("handle.update('new')", output=(live := Output(4000)))
    updates = list(live.updates.values())
    assert (later.displays, texts(updates)) == ([], ["'new'"])
    assert updates[0].display_id == result.displays[0].display_id == "a"


async def test_the_event_loop_is_there_without_await_and_asyncio_run_still_works(run):
    source = "import asyncio\ntask = asyncio.create_task(asyncio.sleep(0, 3))\n"
    source += "asyncio.get_running_loop() is task.get_loop(), asyncio.run(asyncio.sleep(0, 4))"
    assert (await run(source)).value == "(True, 4)"
    assert (await run("await task")).value == "3"
    await run("asyncio.get_event_loop().close()")
    assert (await run("await asyncio.sleep(0, 5)")).value == "5"


async def test_an_output_widget_captures(run):
    await run("import ipywidgets\nout = ipywidgets.Output()")
    result = await run("print('out')\nwith out:\n  print('in'); display(1); 1 / 0")
    assert (result.stdout, result.stderr, result.displays) == ("out\n", "", [])
    (model,) = result.widgets.values()
    kinds = [each["output_type"] for each in model["state"]["outputs"]]
    assert (model["model_name"], kinds) == ("OutputModel", ["stream", "display_data", "error"])
    assert (await run("out.outputs[0]['text']")).value == repr("in\n")


async def test_tqdm_shows_its_notebook_bar(run):
    result = await run("from tqdm.auto import tqdm\nfor _ in tqdm(range(3)): pass")
    (bar,) = result.displays
    assert bar.data["application/vnd.jupyter.widget-view+json"]["model_id"] in result.widgets
    states = [model["state"] for model in result.widgets.values()]
    assert [state["value"] for state in states if "bar_style" in state] == [3]
    assert result.stderr == ""


async def test_help_is_shown_and_input_fails_as_in_jupyter_and_in_python(run):
    assert "number of items" in texts((await run("len?")).displays)[0]
    assert (await run("try: input()\nexcept EOFError: print('none')")).stdout == "none\n"
    piped = (
        "import io, sys\nsys.stdin = io.StringIO('a')\nx = input(); sys.stdin = sys.__stdin__; x"
    )
    assert (await run(piped)).value == "'a'"
