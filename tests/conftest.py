import asyncio
import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings
from sqlalchemy import make_url

from runwright.app import App
from runwright.settings import Settings, load_settings, variable_names
from runwright.testing import Clock
from tests.models.strict import strict_stand_ins  # noqa: F401
from tests.support.forks import Forks, fork_exec
from tests.support.shortcuts import TESTED_JAILS, take_shortcuts
from tests.support.templates import SQLITE_TEMPLATE, migrate, postgres_database

COLD = bool(os.environ.get("TEST_COLD"))
"""Whether to do without forked processes, copied databases and the other shortcuts."""
LONG_FILES = (
    "tests/approvals/test_kills.py",
    "tests/notebooks/test_processes.py",
    "tests/release/",
    "tests/runs/test_recovery.py",
    "tests/sandbox/test_contract.py",
    "tests/sandbox/test_data_job.py",
    "tests/sandbox/test_variables.py",
    "tests/saved/test_schedules.py",
    "tests/server/test_official_clients.py",
    "tests/web/",
)
"""The tests that take longer than their number suggests."""
ABOUT_MIGRATION = ("tests/home/test_backup.py", "tests/release/", "tests/store/")
PR_SET_CHILD_SUBREAPER = 36
UNATTENDED = {"network", "planner", "saved", "tools"}
"""The folders whose tests send writes with nobody there to approve them."""

hypothesis_settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
hypothesis_settings.load_profile("seeded")


def pytest_configure():
    for field in Settings.model_fields:
        for name in variable_names(field):
            os.environ.pop(name, None)
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
    if sys.platform == "linux":
        # Orphans then become our children, where the leak check sees them.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A shell starts `make test &` with SIGINT ignored, and the tests' processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.set_threshold(20_000)
    if not COLD:
        take_shortcuts()


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk through all that the tests have imported.


def pytest_make_parametrize_id(val, argname):
    """Every worker must collect the same ids, and bytes may hold a timestamp, as gzip's do."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_modifyitems(config, items):
    unwanted = set() if "slow" in config.option.markexpr else {"slow"}
    if sys.platform != "darwin":
        unwanted.add("macos")
    dropped = [item for item in items if unwanted & {mark.name for mark in item.iter_markers()}]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]
    if hasattr(config, "workerinput"):
        put_long_files_first(items)


def put_long_files_first(items):
    """Orders the files so that no worker starts a long one when the others are nearly done."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (not item.nodeid.startswith(LONG_FILES), -counts[item.path]))


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("TEST_NO_SKIPS") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def forks():
    with contextlib.closing(Forks()) as forks, pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux" and not COLD:
            patch.setattr(subprocess, "_fork_exec", forks.fork_exec)
            patch.setattr(subprocess, "_USE_POSIX_SPAWN", False)
        yield forks


@pytest.fixture
def cold_start(monkeypatch):
    """Makes a test's processes import and migrate everything, as on a user's first start."""
    monkeypatch.delenv(SQLITE_TEMPLATE, raising=False)
    monkeypatch.delenv(TESTED_JAILS, raising=False)
    monkeypatch.setattr(subprocess, "_fork_exec", fork_exec)


@pytest.fixture(scope="module", autouse=True)
def no_process_left_behind(forks):
    yield
    children = psutil.Process().children(recursive=True)
    ours = [each for each in children if not forks.server or each.pid != forks.server.pid]
    _, alive = psutil.wait_procs(ours, timeout=60)
    left = []
    for process in alive:
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                left.append(process.cmdline())
                process.kill()
    assert not left


@pytest.fixture(scope="module", autouse=True)
def confirm_off_where_unattended(request):
    """A test can still ask for approvals with the `confirm` setting."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name in UNATTENDED:
            patch.setenv("RUNWRIGHT_CONFIRM", "off")
        yield


@pytest.fixture(scope="module", autouse=True)
def short_waits_without_a_host(request):
    """Other tests would sit out the seconds that spare a host's model a turn."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "hosts":
            patch.setenv("RUNWRIGHT_APPROVAL_WAIT", "0")
            patch.setenv("RUNWRIGHT_TASK_AFTER", "0.25")
        yield


@pytest.fixture
def clock():
    """runwright's clock, here and in the processes that the test starts."""
    with Clock() as settable:
        yield settable


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    file = tmp_path_factory.mktemp("template") / "template.db"
    migrate(file.parent, f"sqlite:///{file}")
    return file


@pytest.fixture(scope="session")
def postgres_template(tmp_path_factory):
    with postgres_database() as url:
        migrate(tmp_path_factory.mktemp("template"), url)
        yield make_url(url).database


@pytest.fixture(scope="module", autouse=True)
def uses_templates(request):
    """A new database is a migrated copy, except where the tests are about its migration."""
    if COLD or request.node.nodeid.startswith(ABOUT_MIGRATION):
        yield False
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SQLITE_TEMPLATE, str(request.getfixturevalue("sqlite_template")))
        yield True


@pytest.fixture(scope="session")
def working_jails(tmp_path_factory):
    async def check():
        async with App(load_settings(home=tmp_path_factory.mktemp("self-test"))) as app:
            return await app.sandbox.check_jails()

    with ThreadPoolExecutor(1) as thread:  # This thread's event loop belongs to the tests.
        problems = thread.submit(asyncio.run, check()).result()
    return [name for name, problem in problems.items() if problem is None]


@pytest.fixture(scope="module", autouse=True)
def jails_are_tested_once(request):
    """An app trusts a jail that has passed its self-test, except in the tests of a first start."""
    with pytest.MonkeyPatch.context() as patch:
        if not COLD and request.path.parent.name not in ("cli", "release", "sandbox"):
            patch.setenv(TESTED_JAILS, " ".join(request.getfixturevalue("working_jails")))
        yield


@pytest.fixture
def postgres_url(request, uses_templates):
    """A new database with no rows, on the server that TEST_POSTGRES_URL names."""
    if not os.environ.get("TEST_POSTGRES_URL"):
        pytest.skip("set TEST_POSTGRES_URL to test on Postgres")
    is_copy = uses_templates and "cold_start" not in request.fixturenames
    template = request.getfixturevalue("postgres_template") if is_copy else "template1"
    with postgres_database(template) as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    """Runs a test on both databases. None stands for SQLite in the home."""
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else None


@pytest.fixture
async def make_app(home):
    """Builds apps on one home, from settings by field name, and closes them afterwards."""
    async with contextlib.AsyncExitStack() as stack:

        def make(**overrides):
            app = App(load_settings(**{"home": home, **overrides}))
            stack.push_async_callback(app.aclose)
            return app

        yield make
