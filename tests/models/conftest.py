import uuid

import pytest

from runwright.models.accounts import Account
from runwright.models.chat import Prompt
from runwright.models.ledger import open_account
from runwright.models.spending import balances
from runwright.testing import ModelServer
from tests.models.strict import LISTS


class Caller:
    """Calls models on an account of its own, as a run does."""

    def __init__(self, app, max_usd):
        self.app = app
        self.account = Account(uuid.uuid4().hex, "ada")
        self.events = []
        with app.db.writing() as connection:
            open_account(connection, self.account, max_usd)

    async def __call__(self, *models, messages=None, on_text=None, **options):
        prompt = Prompt(messages or [{"role": "user", "content": "Say something"}], **options)
        return await self.app.models.complete(
            self.account, models, prompt, notify=self._notify, on_text=on_text
        )

    async def spend(self):
        return (await self.app.db.read(balances, [self.account.id]))[self.account.id]

    async def _notify(self, type, message):
        self.events.append(type)


@pytest.fixture
def server():
    with ModelServer(models=LISTS["own"]) as server:
        yield server


@pytest.fixture
def caller(make_app, server):
    def make(max_usd=5, **settings):
        return Caller(make_app(**server.settings | {"retry_delay": 0} | settings), max_usd)

    return make
