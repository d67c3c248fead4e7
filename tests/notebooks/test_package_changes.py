"""Indexes that are set for pip, and packages that change under a live kernel."""

import json

import pytest

from runwright import InvalidInput, Unavailable
from runwright.sandbox.packages.install import install_python
from runwright.settings import load_settings
from tests.notebooks.test_dependencies import new_notebook, run
from tests.sandbox.test_packages import npm_from_the_real_registry, registry  # noqa: F401

pytestmark = pytest.mark.anyio


@pytest.fixture
def index(registry):  # noqa: F811
    for version in "12":
        registry.add_wheel("rate", {"rate/__init__.py": f"version = {version}"}, version)
    registry.add_wheel("price", {"price.py": "import rate"}, requires="rate")
    registry.add_wheel("other", {"other.py": ""})
    return registry


@pytest.fixture
def pip_conf(index, tmp_path, monkeypatch):
    """The user's pip.conf. A request for the public index goes to our server, which refuses it."""
    for name in ("PIP_INDEX_URL", "PIP_CONFIG_FILE"):
        monkeypatch.delenv(name)
    for name in ("HTTPS_PROXY", "https_proxy"):
        monkeypatch.setenv(name, index.url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "config/pip").mkdir(parents=True)
    return tmp_path / "config/pip/pip.conf"


async def install(tmp_path, **settings):
    return await install_python(load_settings(**settings), ["other"], tmp_path / "site")


@pytest.mark.parametrize(
    "text",
    [
        "[global]\nindex-url = URL/simple\nfind-links = /missing",
        "\ufeff[install]\r\nindex_url: URL/simple\r\n[global]\r\nindex-url = URL/wrong",
        "[global]\nindex-url = URL/empty\nextra-index-url =\n  URL/a%20b\n  URL/simple",
        "[global]\nno-index = yes\nfind-links = URL/simple/other/",
    ],
)
async def test_an_index_in_pip_conf_is_used(index, pip_conf, tmp_path, text):
    pip_conf.write_text(text.replace("URL", index.url))
    assert await install(tmp_path) == ["other==1"]


async def test_only_a_local_extra_index_leaves_other_versions_open(index, pip_conf, tmp_path):
    (tmp_path / "local/rate").mkdir(parents=True)
    wheel = "rate-1-py3-none-any.whl"
    page = f'<a href="{index.url}/{wheel}">{wheel}</a>'
    (tmp_path / "local/rate/index.html").write_text(page)
    index._pages["/private/rate/"] = page.encode()
    start = f"[global]\nindex-url = {index.url}/simple\nextra-index-url = "
    pip_conf.write_text(f"{start}{index.url}/private")
    with pytest.raises(InvalidInput, match="rate==2"):
        await install_python(load_settings(), ["rate==2"], tmp_path / "site")
    pip_conf.write_text(f"{start}{(tmp_path / 'local').as_uri()}")
    for wanted, found in (("rate", "rate==1"), ("rate==2", "rate==2")):
        assert await install_python(load_settings(), [wanted], tmp_path / "site") == [found]


async def test_variables_and_uv_toml_come_before_pip_conf(index, pip_conf, tmp_path, monkeypatch):
    pip_conf.write_text(f"[global]\nindex-url = {index.url}/simple")
    (uv_toml := tmp_path / "config/uv/uv.toml").parent.mkdir()
    for form in ("index-url = 'URL'", "[[index]]\nurl = 'URL'\ndefault = true"):
        uv_toml.write_text(form.replace("URL", f"{index.url}/empty"))
        with pytest.raises(InvalidInput, match="not found"):
            await install(tmp_path)
    uv_toml.unlink()
    for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX"):
        with monkeypatch.context() as patch, pytest.raises(InvalidInput, match="not found"):
            patch.setenv(name, f"{index.url}/empty")
            await install(tmp_path)


async def test_a_pip_conf_that_is_broken_or_open_to_code_stops_the_install(pip_conf, tmp_path):
    pip_conf.write_text("index-url = http://me:hunter2@127.0.0.1/simple")
    with pytest.raises(Unavailable, match=r"pip\.conf: it is not a valid") as refusal:
        await install(tmp_path)
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(Unavailable, match="Code can change"):
        await install(tmp_path, workdir=pip_conf.parent)


async def test_the_cell_after_an_upgrade_has_the_new_version(index, make_app):
    notebooks = make_app().notebooks
    ids = await new_notebook(notebooks, "python", **{"requirements.txt": "rate==1\nother"})
    await run(notebooks, ids, "import rate; kept = 7; log = open('log', 'w'); log.write('a')")
    index.add_wheel("other", {"other.py": ""}, "2")
    await notebooks.install(*ids, ["other==2", "price"])
    untouched = await run(notebooks, ids, "log.closed")
    assert (untouched.value, untouched.notice) == ("False", None)

    assert "rate==2" in await notebooks.install(*ids, ["rate==2"])
    after = await run(notebooks, ids, "rate.version, kept, open('log').read()")
    assert (after.value, after.lost) == ("(2, 7, 'a')", ["log"])
    assert "imported: rate." in after.notice
    assert "until the next cell" in (await run(notebooks, ids, "%pip install rate==1")).stdout
    assert (await run(notebooks, ids, "rate.version")).value == "1"


async def test_a_package_of_the_environment_is_upgraded_too(index, make_app, tmp_path):
    notebooks = make_app(packages=["rate==1"], cache_dir=tmp_path / "cache").notebooks
    for first, is_replaced in (("import rate", True), ("pass", False)):
        ids = await new_notebook(notebooks, "python")
        await run(notebooks, ids, f"{first}\n%pip install rate==2\nimport rate")
        after = await run(notebooks, ids, "rate.version")
        assert (after.value, bool(after.notice)) == ("2", is_replaced)


async def test_a_python_package_that_is_no_longer_listed_is_gone(index, make_app):
    notebooks = make_app().notebooks
    ids = await new_notebook(notebooks, "python", **{"requirements.txt": "price\nother"})
    assert (await run(notebooks, ids, "import price, other")).success
    listed = await notebooks.file(*ids, "requirements.txt")
    await notebooks.update_cell(*ids, listed.id, "other")
    for name in ("price", "rate"):
        assert (await run(notebooks, ids, f"import {name}")).error.name == "ModuleNotFoundError"
    assert (await run(notebooks, ids, "import other")).success
    await notebooks.delete_cell(*ids, listed.id)
    assert (await run(notebooks, ids, "import other")).error.name == "ModuleNotFoundError"
    await notebooks.install(*ids, ["other"])
    assert (await run(notebooks, ids, "import other")).success


async def test_an_npm_package_that_is_no_longer_listed_is_gone(index, make_app, home):
    for name in "ab":
        index.add_npm(name)
    app = make_app()
    ids = await new_notebook(app.notebooks, "javascript")
    await app.notebooks.install(*ids, ["a", "b"])
    listed = await app.notebooks.file(*ids, "package.json")
    for names in ("b", ""):
        manifest = json.dumps({"dependencies": dict.fromkeys(names, "1")})
        await app.notebooks.update_cell(*ids, listed.id, manifest)
        assert (await app.notebooks.execute(*ids, listed.id)).success
        found = app.sandbox.workspace(ids[1]).root.glob("node_modules/*/package.json")
        assert [file.parent.name for file in found] == list(names)
