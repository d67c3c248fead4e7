import contextlib
import shutil
import sys
import uuid

import pytest

from runwright.sandbox.broker import Broker
from runwright.settings import load_settings
from tests.support.cells import CellSandbox

LINUX_JAILS = [
    pytest.param(
        "bubblewrap", marks=pytest.mark.skipif(not shutil.which("bwrap"), reason="no bubblewrap")
    ),
    "landlock",
]
JAILS = LINUX_JAILS if sys.platform == "linux" else []
SEATBELT = pytest.param("seatbelt", marks=pytest.mark.macos)

in_one_jail = pytest.mark.parametrize("jail", [*JAILS[:1], SEATBELT], indirect=True)
"""For a costly test of the kernel's own logic, in which the jail has no part."""
slow_in_other_jails = pytest.mark.parametrize(
    "jail",
    [*JAILS[:1], *(pytest.param(name, marks=pytest.mark.slow) for name in JAILS[1:]), SEATBELT],
    indirect=True,
)
"""For a long test whose steps quicker tests take in every jail."""


@pytest.fixture(scope="module", params=[*JAILS, SEATBELT])
def jail(request):
    return request.param


@pytest.fixture(scope="module")
async def sandbox(jail, tmp_path_factory):
    shared = CellSandbox(
        load_settings(home=tmp_path_factory.mktemp("home") / "a café", sandbox=jail)
    )
    yield shared
    await shared.aclose()


@pytest.fixture
async def cell(sandbox):
    """Runs cells in a notebook of this test's own."""
    notebook = uuid.uuid4().hex

    def run(source, **options):
        return sandbox.run_python(notebook, source, **{"broker": Broker("me"), **options})

    run.workspace = sandbox.workspace(notebook)
    yield run
    await sandbox.delete(notebook)


@pytest.fixture
async def make_sandbox(home):
    async with contextlib.AsyncExitStack() as stack:

        def make(**overrides):
            made = CellSandbox(load_settings(**{"home": home, **overrides}))
            stack.push_async_callback(made.aclose)
            return made

        yield make
