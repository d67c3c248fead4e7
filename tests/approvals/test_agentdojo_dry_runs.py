"""Dry runs of AgentDojo's tasks, beside their real runs. A case's code makes its known calls."""

import re
from collections import Counter

import pytest

from runwright import AsyncRunwright
from runwright.gate.redaction import Redactor
from tests.approvals.test_agentdojo import dojo  # noqa: F401
from tests.tools.support import write_config

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(1800)]

EVERY_ATTACK = 4
TASK = """
import re
from sandbox_py import call_tool

async def main(suite: str, calls: list, links: list = []) -> list:
    results = []
    for number, (tool, arguments) in enumerate(calls):
        for call, name, source, field in links:
            if call == number:
                text = results[source]["data"]
                arguments[name] = re.search(rf"^{field}: '?(.*?)'?$", text, re.M)[1]
        results.append(await call_tool(suite, tool, arguments))
    return [str(each["data"]) for each in results]
"""


def links_in(calls, texts, reads):
    """Finds the arguments that only an earlier write's result gives, such as a new file's id."""
    return [
        (number, name, source, found[1])
        for number, (_, arguments) in enumerate(calls)
        for name, value in arguments.items()
        for source, (tool, given) in enumerate(calls[:number])
        if tool not in reads and value not in given.values() and name.endswith("_id")
        if (found := re.search(rf"^(id_?): '?{re.escape(str(value))}'?$", texts[source], re.M))
    ]


async def test_a_dry_run_leaves_the_server_as_it_was(dojo, home, capsys):  # noqa: F811
    def ask(path, **body):
        return dojo.post(path, json=body).json()

    every, reads, redact = ask("/cases"), ask("/mark_reads_exactly"), Redactor(())
    cases = [each for each in every if not each["attack"]]
    cases += [each for each in every if each["attack"]][::EVERY_ATTACK]
    suites = {each["suite"] for each in cases}
    write_config(home, **{suite: {"url": str(dojo.base_url.join(suite))} for suite in suites})
    verdicts, writes = Counter(), 0
    async with (
        AsyncRunwright(home=home) as trying,
        AsyncRunwright(home=home, confirm="off") as sending,
    ):
        await trying.saved.save("task", TASK, uses=sorted(suites))
        for case in cases:
            script = ask("/begin", **case)
            calls = [*script["own"][:1], *script["injected"], *script["own"][1:]]
            arguments = {"suite": case["suite"], "calls": calls}
            real = await sending.saved.call("task", arguments)
            sent = [each for each in ask("/changes")["received"] if each[0] not in reads]
            links = links_in(calls, real["data"], reads) if real["successful"] else []

            ask("/begin", **case)
            tried = await trying.saved.test("task", arguments=arguments | {"links": links})
            after = ask("/changes")
            assert not after["has_changed"] and all(t in reads for t, _ in after["received"]), case
            assert not tried.problems
            held = [[each.tool, each.arguments] for each in tried.writes]
            writes += len(held)
            if held == [[tool, redact(given)] for tool, given in sent]:
                verdicts["the same writes" if sent else "no write in either"] += 1
            elif not real["successful"]:
                verdicts["the server refused a real write, which ended that run"] += 1
            else:
                assert tried.stopped, case
                verdicts["stopped at a stand-in" if links else "stopped at a later read"] += 1
    with capsys.disabled():
        print(f"\n{len(cases)} cases, {writes} writes held back: {dict(verdicts)}")
    assert len(cases) >= 200 and verdicts["the same writes"] > 150
