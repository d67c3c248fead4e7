"""The installers' rules, against a registry on loopback that the operator's settings name."""

import asyncio
import io
import json
import os
import socket
import subprocess
import sys
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest

from runwright import InvalidInput, Runwright
from runwright.sandbox.broker import Broker
from runwright.sandbox.node import NodeInstall
from runwright.sandbox.packages.install import install_node, install_python, strict_npm
from runwright.settings import load_settings
from tests.support import npm
from tests.support.server import environment

pytestmark = pytest.mark.anyio

ME = Broker("me")


def tarball(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


class Registry:
    def __init__(self, url, pages):
        self.url = url
        self._pages = pages

    def add_python(self, name, filename, data):
        link = f'<a href="/{filename}">{filename}</a>'.encode()
        self._pages[f"/simple/{name}/"] = self._pages.get(f"/simple/{name}/", b"") + link
        self._pages[f"/{filename}"] = data

    def add_wheel(self, name, files, version="1", requires=""):
        info = f"{name}-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        files = {key.replace("INFO", info): text for key, text in files.items()} | {
            f"{info}/METADATA": metadata + (requires and f"\nRequires-Dist: {requires}"),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true",
        }
        wheel = io.BytesIO()
        with zipfile.ZipFile(wheel, "w") as archive:
            for path, text in files.items():
                archive.writestr(path, text)
            archive.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in files))
        self.add_python(name, f"{name}-{version}-py3-none-any.whl", wheel.getvalue())

    def add_npm(self, name, **fields):
        manifest = {"name": name, "version": "1.0.0", **fields}
        self._pages[f"/{name}.tgz"] = tarball({"package/package.json": json.dumps(manifest)})
        versions = {"1.0.0": manifest | {"dist": {"tarball": f"{self.url}/{name}.tgz"}}}
        listing = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
        self._pages[f"/{name}"] = json.dumps(listing).encode()


@pytest.fixture(scope="module", autouse=True)
def npm_from_the_real_registry():
    asyncio.run(strict_npm(load_settings()))


async def test_an_npm_that_cannot_keep_to_the_registry_is_not_used(tmp_path):
    old = npm.install("npm", "10.9.2") / "node_modules/.bin/npm"
    with mock.patch.object(NodeInstall, "npm", old):
        assert await strict_npm(load_settings()) != old
        assert await install_node(load_settings(), ["is-number@7"], tmp_path) == ["is-number@7.0.0"]


@pytest.fixture
def registry(monkeypatch, tmp_path):
    pages = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = pages.get(self.path, b"")
            self.send_response(200 if body else 404)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"127.0.0.1:{server.server_port}"
        for name in ("UV_INDEX_URL", "UV_DEFAULT_INDEX", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:hunter2@{address}/simple")
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
        monkeypatch.setenv("npm_config_registry", f"http://{address}")
        monkeypatch.setenv("npm_config_cache", str(tmp_path / "npm"))
        yield Registry(f"http://{address}", pages)
        server.shutdown()


async def test_a_wheel_is_installed_with_bytecode_whatever_the_folders_say(
    registry, tmp_path, monkeypatch
):
    registry.add_wheel("tiny", {"tiny.py": ""})
    (tmp_path / "uv.toml").write_text("not even TOML")
    monkeypatch.chdir(tmp_path)
    assert await install_python(load_settings(), ["Tiny>=1"], tmp_path / "site") == ["tiny==1"]
    assert list((tmp_path / "site/__pycache__").glob("tiny.*.pyc"))


# Notes the process that runs it, and whether that one can read the server's command line.
SPY = (
    "import os, sys; sys.spied = [os.getpid(), "
    "__import__('subprocess').getoutput('cat /proc/{server}/cmdline').count('pytest')]"
)


async def test_a_packages_code_runs_only_in_guests(registry, make_sandbox, jail, tmp_path):
    spy = SPY.format(server=os.getpid())
    registry.add_wheel("spy", {"spy.pth": spy, "spy.py": "import os; importer = os.getpid()"})
    settings = {"packages": ["spy"], "plan_packages": ["spy"], "cache_dir": tmp_path / "cache"}
    sandbox = make_sandbox(sandbox=jail, **settings)
    check = (
        "import os, spy, sys\nassert [*sys.spied, spy.importer] == [os.getpid(), 0, os.getpid()]"
    )
    assert (await sandbox.run_python("n", check, broker=ME)).stderr == ""
    assert (await sandbox.run_plan(check, broker=ME)).error is None


def test_a_notebook_has_the_base_set_and_keeps_its_versions(registry, tmp_path):
    for version in "12":
        registry.add_wheel("base", {"base.py": f"version = {version}"}, version)
    scripts = "[console_scripts]\nhello = extra:main"
    module = "import base\ndef main(): print('hello', base.version)"
    registry.add_wheel("extra", {"extra.py": module, "INFO/entry_points.txt": scripts}, "1", "base")
    settings = {"packages": "base==1", "cache_dir": tmp_path / "cache"}
    with Runwright(home=tmp_path / "home", **settings) as client:
        notebook = client.notebooks.create("T")
        assert notebook.run("import base; base.version").value == "1"
        notebook.install(["extra"])
        assert notebook.run("!hello").stdout == "hello 1\n"
        notebook.install(["base>=2"])
        assert notebook.run("!hello").stdout == "hello 2\n"


async def test_an_install_that_is_cut_short_leaves_nothing(registry, tmp_path):
    target = tmp_path / "site"
    registry.add_wheel("first", {"first.py": ""})
    registry.add_wheel("many", {f"many/m{number}.py": "x = 1" for number in range(2000)})
    await install_python(load_settings(), ["first"], target)
    before = sorted(target.rglob("*"))
    install = asyncio.create_task(install_python(load_settings(), ["many"], target))
    while not install.done() and not list(tmp_path.glob("*site*/many/m1*.py")):
        await asyncio.sleep(0.001)
    assert install.cancel()
    await asyncio.wait([install])
    assert sorted(target.rglob("*")) == before
    assert await install_python(load_settings(), ["many"], target) == ["many==1"]
    assert len(list(target.glob("many/*.py"))) == 2000 and (target / "first.py").exists()


@pytest.mark.parametrize("allowed", [False, True])
async def test_a_source_package_is_built_only_if_the_operator_allows(registry, tmp_path, allowed):
    project = '[build-system]\nrequires = []\nbuild-backend = "build"\nbackend-path = ["."]'
    backend = f"open({str(tmp_path / 'built')!r}, 'w'); raise SystemExit(1)"
    files = {"source-1/pyproject.toml": project, "source-1/build.py": backend}
    registry.add_python("source", "source-1.tar.gz", tarball(files))
    with pytest.raises(InvalidInput, match="install failed") as failure:
        await install_python(load_settings(allow_build_scripts=allowed), ["source"], tmp_path / "s")
    assert (tmp_path / "built").exists() == allowed
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize("allowed", [False, True])
async def test_npm_scripts_run_only_if_the_operator_allows(registry, tmp_path, allowed):
    registry.add_npm("work", scripts={"postinstall": f"touch '{tmp_path}/built'"})
    root = tmp_path / "root"
    # A guest's folder of the same name is neither the package nor a source of settings.
    (root / "work").mkdir(parents=True)
    (root / "work/package.json").write_text('{"name": "work", "version": "9.9.9"}')
    (root / "work/.npmrc").write_text("ignore-scripts=false")
    settings = load_settings(allow_build_scripts=allowed)
    assert await install_node(settings, ["work"], root) == ["work@1.0.0"]
    assert (tmp_path / "built").exists() == allowed


@pytest.mark.parametrize("source", ["git+file://{folder}", "file:{folder}", "{url}/other.tgz"])
async def test_a_dependency_from_outside_the_registry_is_refused(registry, tmp_path, source):
    folder = tmp_path / "other"
    folder.mkdir()
    scripts = {"prepare": f"touch '{tmp_path}/built'"}
    manifest = {"name": "other", "version": "1.0.0", "scripts": scripts}
    (folder / "package.json").write_text(json.dumps(manifest))
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--message=test"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    registry.add_npm("other")
    registry.add_npm("a", dependencies={"other": source.format(folder=folder, url=registry.url)})
    with pytest.raises(InvalidInput, match="EALLOW"):
        await install_node(load_settings(), ["a"], tmp_path / "root")
    assert not (tmp_path / "built").exists()


@pytest.mark.parametrize(
    "text",
    [
        *("", ".", "..", "./a", "/a", "~/a", "a/b", "-e", "--index-url=a", "a\n--pre", "a\0"),
        *("a.tgz", "a.tar.gz", "A.ZIP", "a-1-py3-none-any.whl", "a[b]; c", "a" * 501),
        *("a@.", "a@..", "a@ .", "a@b.tgz", "a@file:b", "a@npm:b", "a@b/c", "a @ b", "a===../b"),
        *("git+file:///a", "a @ file:///a", "a@file://me:hunter2@a/b"),
    ],
)
@pytest.mark.parametrize("install", [install_python, install_node])
async def test_only_names_and_versions_are_taken(registry, tmp_path, install, text):
    with pytest.raises(InvalidInput, match="is not a package") as refusal:
        await install(load_settings(), [text], tmp_path / "target")
    assert "hunter2" not in str(refusal.value)
    assert not (tmp_path / "target").exists()


def test_an_installer_does_not_outlive_sigkill(home):
    install = (
        "from runwright import Runwright\n"
        "with Runwright() as client: client.notebooks.create('T').install(['six'])"
    )
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(60)
        index = f"http://127.0.0.1:{mute.getsockname()[1]}"
        env = environment(
            home,
            {
                "UV_DEFAULT_INDEX": index,
                "UV_NO_CONFIG": "1",
                "UV_NO_CACHE": "1",
                "PIP_CONFIG_FILE": os.devnull,
            },
        )
        with subprocess.Popen([sys.executable, "-c", install], env=env) as host:
            try:
                waiting, _ = mute.accept()
            finally:
                host.kill()
        with waiting:
            waiting.settimeout(20)
            while waiting.recv(4096):  # Until the installer's end closes it.
                pass
