import pytest

from runwright.testing import ModelServer
from tests.evals.support import solve


@pytest.fixture
def server():
    with ModelServer(solve) as server:
        yield server
