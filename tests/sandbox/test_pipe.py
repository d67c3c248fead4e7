"""Whatever a guest writes to its pipe, the host gives a result and goes on."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runwright.sandbox.broker import Broker
from runwright.sandbox.protocol.messages import (
    BrokerCall,
    Cleared,
    Finished,
    Ready,
    Shown,
    Widget,
    parse_message,
)
from tests.sandbox.conftest import in_one_jail

TYPES = "ready clear widget display call done"
WORDS = f"{TYPES} call_tool function_source output install spawn catch_up".split()
KEYS = "type id request method server tool arguments data is_value token exit_code error key"
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS.split()), inner),
    max_leaves=12,
)
objects = st.dictionaries(st.sampled_from(KEYS.split()), values)
calls = st.builds(
    lambda method, rest: {"type": "call", "id": 1, "request": rest | {"method": method}},
    st.sampled_from(WORDS),
    objects,
)
shown = st.builds(lambda data: {"type": "display", "is_value": True, "data": data}, objects)
lines = st.binary() | (values | calls | shown).map(lambda value: json.dumps(value).encode())


@given(lines)
def test_a_line_is_a_message_or_a_value_error(line):
    with contextlib.suppress(ValueError):
        assert isinstance(
            parse_message(line), Ready | Shown | Cleared | Widget | BrokerCall | Finished
        )


@pytest.mark.parametrize("line", [b"[" * 10**6, b'{"type":"ready","x":NaN}', b'"\\ud800"', b"\xff"])
def test_json_that_could_not_be_stored_or_sent_on_is_refused(line):
    with pytest.raises(ValueError):
        parse_message(line)


@in_one_jail
@pytest.mark.anyio
@settings(max_examples=40)
@given(written=st.lists(lines, min_size=1, max_size=5))
async def test_no_line_breaks_the_host_or_passes_a_program(sandbox, written):
    data = b"\n".join(written) + b"\n"
    source = f"import os\nos.write(3, {data!r})\nos._exit(0)"
    assert not (await sandbox.run_program(source, broker=Broker("me"))).success
    assert (await sandbox.run_plan("return 1", broker=Broker("me"))).result == 1
