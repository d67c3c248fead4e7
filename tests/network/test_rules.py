"""The rules as pure functions. Nothing here opens a socket or looks up a name."""

import base64
import gzip
import html
import json
import socket
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runwright import InvalidInput, Unavailable
from runwright.secret_filter import SecretFilter, spellings
from runwright.settings import load_settings
from runwright.settings.hosts import HostPattern
from runwright.transport.addresses import AddressRule
from runwright.transport.bodies import PIECE_BYTES
from runwright.transport.compression import decompressed
from tests.network.support import CORE, KEY

pytestmark = pytest.mark.anyio

PUBLIC = ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"]
PRIVATE = """
    127.0.0.1 127.8.9.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 100.64.0.1 169.254.169.254
    192.0.0.192 168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00::1 fec0::1 ff0e::1
    ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 64:ff9b:1::a00:1 2002:a00:1:: 2001:0:a00:1::1
"""
REDACTOR = SecretFilter(spellings(KEY.encode(), b"<key>"))


async def permitted(found, listed=(), host="api.test", port=443, **options):
    async def resolver(_name):
        if found is None:
            raise socket.gaierror
        return found

    patterns = [HostPattern.parse(each) for each in listed]
    rule = AddressRule(patterns, "10.9.9.9", 2150, resolver=resolver, **options)
    return [str(each) for each in await rule.addresses(host, port)]


async def test_only_the_public_addresses_of_a_name_are_dialled():
    assert await permitted([*PRIVATE.split(), *PUBLIC]) == PUBLIC
    for address in PRIVATE.split():
        with pytest.raises(InvalidInput, match=r"private address.*--allow-host"):
            await permitted([address], ["*", "api.test"])
    with pytest.raises(InvalidInput, match="private address"):
        await permitted(PUBLIC, ["*"], host="10.0.0.5")
    with pytest.raises(Unavailable, match="no address"):
        await permitted(None)


async def test_a_listed_address_is_taken_as_meant():
    for listed in ("10.0.0.5", "10.0.0.5:443"):
        assert await permitted(["10.0.0.6", "10.0.0.5"], [listed]) == ["10.0.0.5"]
    with pytest.raises(InvalidInput, match=r"10\.0\.0\.5:443"):
        await permitted(["10.0.0.5"], ["10.0.0.5:80"])


@pytest.mark.parametrize("own", ["127.0.0.1", "::1", "0.0.0.0", "::ffff:7f00:1", "10.9.9.9"])
async def test_no_grant_opens_the_own_server(own):
    with pytest.raises(InvalidInput, match="own server"):
        await permitted([own], [own], port=2150, allows_private=True)


@pytest.mark.parametrize(
    ("pattern", "fits", "does_not"),
    [
        ("API.Example.test.", "api.example.test", "x.api.example.test"),
        ("*.example.test", "a.b.example.test", "example.test"),
        ("*.example.test", "a.example.test", "badexample.test"),
        (" https://example.test/ ", "example.test", "example.test.evil.test"),
        ("bücher.test", "xn--bcher-kva.test", "bucher.test"),
        ("[0:0::1]:443", "::1", "::2"),
    ],
)
def test_a_pattern_fits_whole_names(pattern, fits, does_not):
    parsed = HostPattern.parse(pattern)
    assert parsed.matches(fits, 443) and not parsed.matches(does_not, 443)


@pytest.mark.parametrize(
    ("setting", "told"),
    [
        ({"allow_host": ["example.test/v1"]}, "allowed whole"),
        ({"allow_host": ["example.test:99999"]}, "is written as"),
        ({"allow_host": [f"ada:{CORE}@example.test"]}, "is written as"),
        ({"secret": [f"API_KEY={KEY}"]}, "NAME@HOST"),
        ({"secret": ["API_KEY@*"]}, "name its host"),
        ({"secret": ["API_KEY@a.test"], "pass_env": ["API_KEY"]}, "--pass-env shows it"),
    ],
)
def test_a_bad_grant_is_explained_and_not_repeated(home, setting, told):
    with pytest.raises(InvalidInput, match=told) as refusal:
        load_settings(home=home, **setting)
    assert CORE not in str(refusal.value)


async def pieces_of(data, size):
    for at in range(0, len(data), size):
        yield data[at : at + size]


@given(
    st.lists(st.sampled_from([KEY.encode(), KEY[:9].encode(), b"\n", b"x" * 40, b"s"])),
    st.integers(1, 90),
    st.booleans(),
)
async def test_a_secret_is_redacted_however_the_reply_is_cut(parts, size, keep_length):
    data = b"".join(parts)
    redacted = [
        each async for each in REDACTOR.stream(pieces_of(data, size), keep_length=keep_length)
    ]
    replacement = b"*" * len(KEY) if keep_length else b"<key>"
    assert b"".join(redacted) == data.replace(KEY.encode(), replacement)


def test_a_secret_is_redacted_in_its_usual_spellings():
    in_json = json.dumps(KEY)[1:-1]
    escaped = [quote(KEY), quote_plus(KEY), html.escape(KEY), in_json.replace("/", "\\/")]
    for spelled in [*escaped, in_json.replace("&", "\\u0026")]:
        assert REDACTOR.redacted(f"({spelled})".encode()) == b"(<key>)"
    for user in ("", "a", "ab"):
        token = base64.b64encode(f"{user}:{KEY}".encode())
        assert REDACTOR.redacted(token).count(b"*") >= len(KEY)


async def test_a_body_that_expands_far_comes_in_bounded_pieces():
    packed = gzip.compress(bytes(20 * PIECE_BYTES)) * 2
    sizes = [len(each) async for each in decompressed(pieces_of(packed, len(packed)), b"gzip")]
    assert (sum(sizes), max(sizes)) == (40 * PIECE_BYTES, PIECE_BYTES)
