"""The self-test, and what can be checked of Seatbelt's profile on any system."""

import re
from multiprocessing import shared_memory

import pytest

from runwright.rights import Rights
from runwright.sandbox.access import grant
from runwright.sandbox.jails import NoJail
from runwright.sandbox.jails.seatbelt import Seatbelt
from runwright.sandbox.selection import platform_jails, self_test
from runwright.settings import load_settings

pytestmark = pytest.mark.anyio


async def test_the_self_test_tries_the_hosts_environment(home, jail):
    home.mkdir()
    settings = load_settings(home=home)
    assert "read runwright's environment" in await self_test(settings, NoJail())
    backend = next(each for each in platform_jails() if each.name == jail)
    assert await self_test(settings, backend) is None


@pytest.fixture
def rules(home):
    folders = {"temp": home / "tmp", "view": home / "view"}
    grants = grant(load_settings(home=home), Rights(), readable=[], writable=[], **folders)
    [(_, profile)] = Seatbelt().confine(grants).child_steps
    assert profile.count("(") == profile.count(")")
    return re.split(r"\n(?=\()", profile)


def test_seatbelt_shows_a_guest_no_process_but_itself(rules):
    assert [rule for rule in rules if "process-info" in rule or "process*" in rule] == [
        "(deny process-info*)",
        "(allow process-info* (target self))",
    ]
    # Either right is enough to read another process's environment.
    [sysctls] = [rule for rule in rules if "sysctl" in rule]
    assert not "kern.procargs2".startswith(tuple(re.findall('"(.*?)"', sysctls)))


def test_seatbelt_allows_no_network_since_the_proxy_is_reached_by_pairs(rules):
    assert "(deny default)" in rules
    assert not [rule for rule in rules if re.match(r"\(allow (network|system-socket)", rule)]


def test_seatbelt_allows_the_names_that_python_gives_to_shared_memory(rules):
    [rule] = [rule for rule in rules if rule.startswith("(allow ipc-posix-shm")]
    assert shared_memory._make_filename().startswith(tuple(re.findall('prefix "(.+?)"', rule)))
