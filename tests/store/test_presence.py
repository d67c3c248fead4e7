import asyncio
import sys

import pytest

pytestmark = pytest.mark.anyio

ANNOUNCER = """
import asyncio, sys
from runwright.app import App
from runwright.settings import load_settings
app = App(load_settings(home=sys.argv[1], database_url=sys.argv[2], process_timeout=1))
print(asyncio.run(app.presence.announce()), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("other_home", ["home", "another-machine"])
async def test_a_process_is_dead_only_after_it_was_killed(make_app, tmp_path, other_home):
    url = f"sqlite:///{tmp_path}/shared.db"
    presence = make_app(database_url=url, process_timeout=2).presence
    other = await asyncio.create_subprocess_exec(
        sys.executable, "-c", ANNOUNCER, tmp_path / other_home, url, stdin=-1, stdout=-1
    )
    other_id = (await other.stdout.readline()).decode().strip()
    for _ in range(5):
        assert await presence.dead_among([other_id, presence.id]) == set()
        await asyncio.sleep(0.5)
    other.kill()
    await other.wait()
    async with asyncio.timeout(30):
        while await presence.dead_among([other_id]) != {other_id}:
            await asyncio.sleep(0.1)


async def test_containers_with_one_host_name_and_home_path_both_live(make_app, home, tmp_path):
    url = f"sqlite:///{tmp_path}/shared.db"
    other = await asyncio.create_subprocess_exec(
        sys.executable, "-c", ANNOUNCER, home, url, stdin=-1, stdout=-1
    )
    other_id = (await other.stdout.readline()).decode().strip()
    home.rename(tmp_path / "its-own-volume")
    presence = make_app(database_url=url).presence
    await presence.announce()
    assert await presence.dead_among([other_id]) == set()
    other.kill()
    await other.wait()
