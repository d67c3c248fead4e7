"""The installers' rules, against a registry on loopback that the operator's settings name."""

import asyncio
import io
import json
import socket
import subprocess
import sys
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest

from runwright.errors import InvalidInput
from runwright.sandbox.node import Node
from runwright.sandbox.packages import install_node, install_python, strict_npm
from runwright.settings import load_settings
from tests.support import npm
from tests.support.server import environment

pytestmark = pytest.mark.anyio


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
        self._pages[f"/simple/{name}/"] = f'<a href="/{filename}">{filename}</a>'.encode()
        self._pages[f"/{filename}"] = data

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
    with mock.patch.object(Node, "npm", old):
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
        for name in ("UV_INDEX_URL", "UV_DEFAULT_INDEX", "PIP_EXTRA_INDEX_URL"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:hunter2@{address}/simple")
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
        monkeypatch.setenv("npm_config_registry", f"http://{address}")
        monkeypatch.setenv("npm_config_cache", str(tmp_path / "npm"))
        yield Registry(f"http://{address}", pages)
        server.shutdown()


async def test_a_wheel_is_installed_with_bytecode_whatever_the_folders_say(
    registry, tmp_path, monkeypatch
):
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "")
        archive.writestr(
            "tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1"
        )
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("tiny-1.dist-info/RECORD", "tiny.py,,")
    registry.add_python("tiny", "tiny-1-py3-none-any.whl", wheel.getvalue())
    (tmp_path / "uv.toml").write_text("not even TOML")
    monkeypatch.chdir(tmp_path)
    assert await install_python(load_settings(), ["Tiny>=1"], tmp_path / "site") == ["tiny==1"]
    assert list((tmp_path / "site/__pycache__").glob("tiny.*.pyc"))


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
            home, {"UV_DEFAULT_INDEX": index, "UV_NO_CONFIG": "1", "UV_NO_CACHE": "1"}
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
