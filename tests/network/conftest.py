import os

import pytest
import trustme

from tests.network.support import KEY
from tests.sandbox.conftest import jail  # noqa: F401
from tests.support.api import Api


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture(scope="session")
def trusted(authority, tmp_path_factory):
    path = tmp_path_factory.mktemp("trust") / "authority.pem"
    authority.cert_pem.write_to_path(path)
    return path


@pytest.fixture(autouse=True)
def server_variables(monkeypatch, trusted):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
    monkeypatch.setenv("API_KEY", KEY)


@pytest.fixture
def api(authority):
    """Demands the key, over TLS."""
    with Api(KEY, authority) as served:
        yield served


@pytest.fixture
def other(authority):
    """Not allowed, unless a test says so."""
    with Api(authority=authority) as served:
        yield served


@pytest.fixture
def plain():
    with Api() as served:
        yield served


@pytest.fixture
def start(make_app, api):
    """Makes an app that may send the key to `api`."""
    return lambda **settings: make_app(**{"secret": [f"API_KEY@{api.host}"], **settings})
