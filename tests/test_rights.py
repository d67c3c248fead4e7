import itertools
import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runwright.cli.flags import split_settings
from runwright.gate import policy
from runwright.gate.effect import Target
from runwright.gate.stages import confirmation
from runwright.rights import Mount, Rights
from runwright.settings import load_settings
from runwright.settings.hosts import any_matches
from runwright.work import WorkContext, current_rights


def rights(flags="", **overrides):
    flagged, rest = split_settings(shlex.split(flags))
    assert rest == []
    return Rights.of(load_settings(**{"home": "/srv/one", **flagged, **overrides}))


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
def test_settings_that_mean_the_same_give_equal_rights(one, other):
    assert rights(one) == rights(other)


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
    more, less = rights(more), rights(less)
    assert more != less
    assert (more.exceeds(less), less.exceeds(more)) == ([setting], [])


@pytest.mark.parametrize("flags", ["--openrouter-base-url http://127.0.0.1:1", "--mcp-config /a"])
def test_another_destination_exceeds_both_ways(flags):
    assert rights(flags).exceeds(rights()) == rights().exceeds(rights(flags)) != []


def test_its_command_starts_a_process_with_the_same_rights():
    wanted = rights("--mount '/my data:rw,/b' --read-only --openrouter-base-url http://[::1]:1/v1")
    stored = Rights.from_json(json.loads(json.dumps(wanted.to_json())))
    assert rights(stored.worker_command().removeprefix("runwright worker")) == wanted
    assert stored.describe("mount") == "--mount '/b,/my data:rw'"
    assert stored.describe("allow_network") == "no --allow-network"


def test_it_holds_no_secret():
    keyed = rights(composio_api_key="hunter2", openrouter_api_key="hunter2")
    assert "hunter2" not in str(keyed.to_json())
    assert keyed.worker_command() == "COMPOSIO_API_KEY=... runwright worker"


def test_its_command_can_undo_the_file(home):
    home.mkdir()
    (home / "settings.toml").write_text(
        'read_only = true\nmount = ["/a"]\nworkdir = "/w"\nsandbox = "none"\n'
        'openrouter_base_url = "http://127.0.0.1:1"\ncomposio_api_key = "k"'
    )
    wanted = rights("--allow-network")
    command = wanted.worker_command(beside=rights(home=home))
    assert rights(command.removeprefix("runwright worker"), home=home) == wanted


def some(*choices):
    return st.lists(st.sampled_from(choices), max_size=3)


FOLDERS = ["/a", "/a/b", "/a/b/c", "/ab", "/d"]
HOSTS = ["*", "*.a.test", "x.a.test", "x.a.test:443", "*:8080", "10.0.0.5", "10.0.0.5:80"]
GLOBS = ["*", "shop.*", "*.look", "shop.post", "db.*"]
RIGHTS = st.fixed_dictionaries(
    {
        "mount": some(*FOLDERS, *(f"{each}:rw" for each in FOLDERS)),
        "allow_host": some(*HOSTS),
        "secret": some("A@x.a.test", "A@*.a.test:443", "A@x.a.test for ada", "B@10.0.0.5 for bo"),
        "pass_env": some("X", "Y"),
        "allow_tools": st.lists(
            st.lists(st.sampled_from(GLOBS), min_size=1, unique=True), max_size=1
        ),
        **dict.fromkeys(["deny_tools", "read_only_tools", "confirm_tools"], some(*GLOBS)),
        **dict.fromkeys(["read_only", "allow_network", "allow_build_scripts"], st.booleans()),
        "confirm": st.sampled_from(["off", "writes", "all"]),
        "workdir": st.sampled_from([None, "/w", "/v"]),
        "openrouter_base_url": st.sampled_from(["http://one", "http://two"]),
    }
).map(Rights.from_json)


def abilities(of):
    """All that work with these rights can do, found by asking as the product does."""
    found = {("variable", name) for name in of.pass_env} | {("provider", of.openrouter_base_url)}
    found |= {name for name in ("allow_network", "allow_build_scripts") if getattr(of, name)}
    found |= {("workdir", of.workdir)}
    mounts = dict(map(Mount.parse, of.mount))
    for path in (Path(folder, "file") for folder in FOLDERS):
        if inner := next((each for each in path.parents if each in mounts), None):
            found |= {("read", path), ("write" if mounts[inner] else "read", path)}
    for user, host, port in itertools.product(
        ["ada", "bo"], ["x.a.test", "y.a.test", "b.test", "10.0.0.5"], [80, 443, 8080]
    ):
        hosts = of.hosts_of(user)
        found |= {("call", user, host, port)} if any_matches(hosts, host, port) else set()
        listed = [each for each in hosts if each.host == host]
        found |= (
            {("private", user, host, port)}
            if any_matches(listed, host, port) and host[0] == "1"
            else set()
        )
        found |= {
            ("send", s.name, user, host, port)
            for s in of.secrets_of(user)
            if s.pattern.matches(host, port)
        }
    for server, tool in itertools.product(["shop", "db"], ["look", "post"]):
        reads = policy.matches(of.read_only_tools, server, tool)
        if not policy.refused_by(of, server, tool, read_only=reads):
            target = Target(server, tool, {}, None, read_only=reads)
            found |= {("tool", server, tool)}
            found |= set() if confirmation(of, "tool", target) else {("unasked", server, tool)}
    return found - {("provider", None), ("workdir", None)}


@settings(max_examples=300)
@given(RIGHTS, RIGHTS, RIGHTS)
def test_work_never_has_a_right_that_its_maker_or_its_process_lacks(maker, inner, process):
    stored = Rights.from_json(json.loads(json.dumps(maker.to_json())))
    with WorkContext(is_root=True, rights=stored).entered():
        run = current_rights(process)
        with WorkContext(rights=inner).entered():
            nested = current_rights(process)
    assert abilities(run) <= abilities(maker) & abilities(process)
    assert abilities(nested) <= abilities(run) & abilities(inner)
    assert stored == maker and run == process & maker
    assert run.exceeds(maker) == run.exceeds(process) == []
    if not maker.exceeds(process):
        assert abilities(run) == abilities(maker)
