import os

import pytest
import trustme

from runwright.app import App
from runwright.settings import load_settings
from tests.network.support import KEY
from tests.sandbox.conftest import jail  # noqa: F401
from tests.support.api import Api


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module", autouse=True)
def server_variables(authority):
    with pytest.MonkeyPatch.context() as patch, authority.cert_pem.tempfile() as trusted:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("SSL_CERT_FILE", trusted)
        patch.setenv("API_KEY", KEY)
        yield


@pytest.fixture(scope="module")
def api(authority):
    """Demands the key, over TLS."""
    with Api(KEY, authority) as served:
        yield served


@pytest.fixture(scope="module")
def plain():
    """Has no key and no TLS."""
    with Api() as served:
        yield served


@pytest.fixture(scope="module")
def other(authority):
    """Not allowed, unless a test says so."""
    with Api(authority=authority) as served:
        yield served


@pytest.fixture(autouse=True)
def fresh_mocks(request):
    yield
    for name in {"api", "plain", "other"}.intersection(request.fixturenames):
        request.node.funcargs[name].reset()


@pytest.fixture(scope="module")
def grants(api, plain):
    return {"secret": [f"API_KEY@{api.host}"], "allow_host": [plain.host]}


@pytest.fixture(scope="module")
async def app(grants, server_variables, tmp_path_factory):
    async with App(load_settings(home=tmp_path_factory.mktemp("a café"), **grants)) as shared:
        yield shared


@pytest.fixture
def start(make_app, grants):
    """Makes an app with other settings."""
    return lambda **settings: make_app(**grants | settings)
