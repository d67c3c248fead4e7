import pytest

from runwright import NotFound
from runwright.store.tokens import Tokens

pytestmark = pytest.mark.anyio


async def test_tokens_are_revoked_by_secret_id_or_user(make_app, database_url):
    tokens = Tokens(make_app(database_url=database_url).db)
    made = [await tokens.create(user) for user in ("Ada", "ada", "ada", "ada", "bob")]
    assert (await tokens.verify(f"{made[0].token}\r\n")).user == "ada"
    assert await tokens.verify(made[0].id) is None

    for which, gone in ((made[0].token, made[:1]), (made[1].id, made[1:2]), ("ADA", made[2:4])):
        assert {each.id for each in await tokens.revoke(which)} == {each.id for each in gone}
    assert [await tokens.verify(each.token) is None for each in made] == [True] * 4 + [False]
    assert [each.user for each in await tokens.all()] == ["bob"]
    with pytest.raises(NotFound) as refusal:
        await tokens.revoke(made[0].token)
    assert made[0].token not in str(refusal.value)
