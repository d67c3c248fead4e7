import pytest

from tests.alerts.support import Receiver
from tests.approvals.support import Shop


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def shop(home):
    return Shop(home)
