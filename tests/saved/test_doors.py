"""The command line and the Python API."""

import json

import pytest

from runwright import InvalidInput, Runwright
from tests.saved.support import ANNOUNCE, YEARLY
from tests.support.server import run_cli, run_cli_here


def test_a_file_is_saved_called_scheduled_and_deleted_by_command(home, shop, tmp_path):
    def command(*arguments, code=0):
        done = run_cli_here(home, *arguments)
        assert done.returncode == code, done.stderr
        return done

    file = tmp_path / "announce.py"
    file.write_text(ANNOUNCE.replace("    return", "    print('sent é')\n    return"))
    saved = command("tools", "save", file, "--example", '{"text": "first"}').stdout
    assert "version 1: saved.announce(text: str = 'hi')" in saved and "shop.post" in saved
    called = command("tools", "call", "saved", "announce", "{}")
    assert (called.stdout, called.stderr) == ("1\n", "sent é\n")
    assert json.loads(command("tools", "state", "announce", "--set", '{"count": 9}').stdout)

    file.write_text(run_cli(home, "tools", "show", "announce").stdout)
    assert '# uses = ["shop.post"]' in file.read_text()
    assert "no new one" in command("tools", "save", file).stderr
    command("tools", "save", file, "--uses", "shop.post, shop.look")
    assert "shop.look, shop.post" in command("tools", "versions", "announce").stdout

    added = command("schedules", "add", "announce", YEARLY, "--arguments", '{"text": "year"}')
    schedule_id = added.stdout.partition(":")[0]
    assert "runwright worker" in added.stderr and "-01-01 00:00:00" in added.stdout
    assert "It is paused" in command("schedules", "pause", schedule_id).stdout
    assert command("schedules", "run", schedule_id).stdout == "10\n"
    assert "Next:" in command("schedules", "resume", schedule_id).stdout
    (listed,) = json.loads(command("schedules", "list", "--json").stdout)["schedules"]
    assert (listed["state"], listed["last_status"]) == ("active", "completed")
    assert shop.posts == ["hi 1", "year 10"]

    command("schedules", "delete", schedule_id)
    assert "No schedule has" in command("schedules", "pause", schedule_id, code=2).stderr
    command("tools", "delete", "announce")
    assert "no saved tool" in command("tools", "show", "announce", code=2).stderr


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (None, [], "Can't read"),
        (ANNOUNCE.encode("utf-16"), [], "not text in UTF-8"),
        (ANNOUNCE.encode(), ["--example", "[1]"], "--example must be an object"),
        (ANNOUNCE.encode(), ["--source-limit", "100"], "--source-limit"),
    ],
)
def test_a_bad_file_gets_its_cause(home, tmp_path, content, flags, cause):
    if content:
        (tmp_path / "a.py").write_bytes(content)
    refused = run_cli_here(home, "tools", "save", tmp_path / "a.py", *flags)
    assert refused.returncode == 2 and cause in refused.stderr


def test_the_python_api(home, shop):
    with Runwright(home=home) as client:
        assert client.saved.save("announce", ANNOUNCE, example={}).example_result == 1
        assert client.saved.call("announce", {"text": "call"})["data"] == 1
        assert client.runs.wait(client.saved.start("announce")).data["result"] == 2
        schedule = client.schedules.create("announce", "@daily", timezone="Asia/Tokyo")
        assert schedule.next_run.isoformat().endswith("T00:00:00+09:00")
        assert client.runs.wait(client.schedules.run(schedule.schedule_id)).merged_output == "3"
        history = client.saved.history("announce")
        assert [each.schedule_id for each in history] == [schedule.schedule_id, None]
        assert client.saved.test("announce").writes[0].arguments["text"] == "hi 4"
        assert [each.same for each in client.saved.test("announce", against=2).runs] == [True] * 2
        assert client.saved.state("announce") == {"count": 3}
        assert client.as_user("bob").saved.list() == []
        with pytest.raises(InvalidInput, match="Give one of"):
            client.saved.save("nothing")
        assert client.saved.delete("announce").schedules == 1 and client.schedules.list() == []


def test_saving_a_folder_says_what_to_do_instead(home, tmp_path):
    (folder := tmp_path / "jobs").mkdir()
    refused = run_cli_here(home, "tools", "save", folder)
    assert refused.returncode == 2 and "Give a file in it" in refused.stderr
