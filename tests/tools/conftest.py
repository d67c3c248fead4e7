import pytest

from tests.tools.support import write_config


@pytest.fixture
def toolbox(home, make_app):
    """Builds the toolbox of the user `ada`, from config entries and settings."""

    def make(servers=None, **settings):
        if servers is not None:
            write_config(home, **servers)
        return make_app(**{"tool_search": "keyword", **settings}).tools.for_user("ada")

    return make


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"
