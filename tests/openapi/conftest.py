import json

import pytest

from tests.openapi.support import RecordingService
from tests.tools.support import write_config


@pytest.fixture
def service():
    with RecordingService() as running:
        yield running


@pytest.fixture
def other_service():
    with RecordingService() as running:
        yield running


class Shop:
    """The server `shop`, whose entry names the service."""

    def __init__(self, home, make_app, service):
        self.home, self.service, self._make_app = home, service, make_app
        self.file = home / "spec"

    def open(self, spec=None, settings=None, **keys):
        """Writes the spec and the entry, and starts runwright anew."""
        write_config(self.home, shop={"openapi": "spec", "baseUrl": self.service.url} | keys)
        if spec is not None:
            text = spec if isinstance(spec, str | bytes) else json.dumps(spec)
            self.file.write_bytes(text if isinstance(text, bytes) else text.encode())
        self.app = self._make_app(tool_search="keyword", **settings or {})
        self.toolbox = self.app.tools.for_user("ada")

    async def call(self, tool, /, **arguments):
        return await self.toolbox.call("shop", tool, arguments, typed_by_person=True)

    async def sent(self, tool, /, **arguments):
        """The request that a call makes."""
        result = await self.call(tool, **arguments)
        assert result["successful"], result["error"]
        return self.service.seen[-1]

    async def refused(self, tool, /, **arguments):
        """The error of a call that sends nothing."""
        before = len(self.service.seen)
        result = await self.call(tool, **arguments)
        assert (result["outcome"], len(self.service.seen)) == ("refused", before), result
        return result["error"]

    async def tools(self):
        return {each.name: each for each in (await self.toolbox.list_tools(detail="full")).tools}

    async def status(self, fresh=False):
        return (await self.toolbox.servers(fresh=fresh))[0]


@pytest.fixture
def shop(home, make_app, service):
    return Shop(home, make_app, service)
