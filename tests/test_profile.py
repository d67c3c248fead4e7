import shlex

import pytest

from runwright.cli.flags import split_settings
from runwright.settings import load_settings
from runwright.settings.profile import Profile


def profile(flags="", **overrides):
    given, rest = split_settings(shlex.split(flags))
    assert rest == []
    return Profile.of(load_settings(**{"home": "/srv/one", **given, **overrides}))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("", "--home /srv/other --user bob --cell-timeout 5 --openrouter-api-key k"),
        ("", "--mcp-config /srv/one/mcp.json --sandbox landlock"),
        ("--mount /a,/b:rw", "--mount /b/:RW --mount /x/../a:ro"),
        ("--deny-tools A.*,b.*", "--deny-tools b.*,a.*"),
        ("--composio-api-key one", "--composio-api-key rotated"),
    ],
)
def test_settings_that_mean_the_same_give_one_digest(one, other):
    assert profile(one).digest == profile(other).digest


def test_the_digest_is_stable_between_releases():
    assert profile().digest == "44136fa355b3678a"


@pytest.mark.parametrize(
    ("more", "less", "setting"),
    [
        ("", "--read-only", "read_only"),
        ("", "--allow-tools a.*", "allow_tools"),
        ("--allow-tools a.*,b.*", "--allow-tools a.*", "allow_tools"),
        ("--deny-tools a.*", "--deny-tools a.*,b.*", "deny_tools"),
        ("--mount /a", "", "mount"),
        ("--mount /a", "--mount /a/b", "mount"),
        ("--mount /a:rw", "--mount /a", "mount"),
        ("--workdir /a", "", "workdir"),
        ("--allow-network", "", "allow_network"),
        ("--allow-host a.test", "--allow-host a.test:443", "allow_host"),
        ("--allow-host *.a.test", "--allow-host x.a.test,*.y.a.test", "allow_host"),
        ("--allow-host *,10.0.0.5", "--allow-host *", "allow_host"),
        ("--secret A@a.test,B@a.test", "--secret A@a.test", "secret"),
        ("--secret A@a.test", "--secret 'A@a.test for ada'", "secret"),
        ("--secret 'A@a.test for ada bo'", "--secret 'A@a.test for Ada'", "secret"),
        ("--sandbox none", "--sandbox bubblewrap", "sandbox"),
        ("--pass-env A,B", "--pass-env B", "pass_env"),
        ("--composio-api-key k", "", "composio_api_key"),
    ],
)
def test_more_rights_are_told_from_fewer(more, less, setting):
    more, less = profile(more), profile(less)
    assert more.digest != less.digest
    assert (more.exceeds(less), less.exceeds(more)) == ([setting], [])


@pytest.mark.parametrize("flags", ["--openrouter-base-url http://127.0.0.1:1", "--mcp-config /a"])
def test_another_destination_exceeds_both_ways(flags):
    assert profile(flags).exceeds(profile()) == profile().exceeds(profile(flags)) != []


def test_its_command_starts_a_process_with_the_same_profile():
    wanted = profile("--mount '/my data:rw,/b' --read-only --openrouter-base-url http://[::1]:1/v1")
    stored = Profile.model_validate_json(wanted.model_dump_json())
    assert profile(stored.command().removeprefix("runwright worker")) == wanted
    assert stored.describe("mount") == "--mount '/b,/my data:rw'"
    assert stored.describe("allow_network") == "no --allow-network"


def test_it_holds_no_secret():
    keyed = profile(composio_api_key="hunter2", openrouter_api_key="hunter2")
    assert "hunter2" not in keyed.model_dump_json()
    assert keyed.command() == "COMPOSIO_API_KEY=... runwright worker"


def test_its_command_can_undo_the_file(home):
    home.mkdir()
    (home / "settings.toml").write_text(
        'read_only = true\nmount = ["/a"]\nworkdir = "/w"\nsandbox = "none"\n'
        'openrouter_base_url = "http://127.0.0.1:1"\ncomposio_api_key = "k"'
    )
    wanted = profile("--allow-network")
    command = wanted.command(beside=profile(home=home))
    assert profile(command.removeprefix("runwright worker"), home=home) == wanted
