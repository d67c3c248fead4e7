import pytest

from tests.server.sample.gate import Gate


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")
