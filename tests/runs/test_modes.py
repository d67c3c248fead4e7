import json
import threading

import pytest

from runwright import InvalidInput
from runwright.testing import Answer, listed_model

pytestmark = pytest.mark.anyio


def statuses(run):
    return {node.id: node.status for node in run.nodes}


def graph(**depends_on):
    subtasks = [
        {"id": id, "task": f"do {id}", "depends_on": list(on)} for id, on in depends_on.items()
    ]
    return json.dumps({"subtasks": subtasks})


def part_of(request):
    return request.text.splitlines()[-1].removeprefix("do ")


async def test_single_asks_the_best_model_in_the_band(ask, server):
    run = await ask("Name a colour", role={"persona": "a painter", "guardrails": ["one word"]})
    assert (run.status, run.merged_output) == ("completed", "Answer from acme/large")
    assert "index 70" in run.nodes[0].detail["reason"]
    assert run.cost.usd_estimate == pytest.approx(server.bill)
    system, user = server.requests[0].messages
    assert "a painter" in system["content"] and "one word" in system["content"]
    assert user["content"] == "Name a colour"


async def test_a_collective_asks_different_makers_and_merges(ask, server):
    run = await ask(mode="collective", merge={"style": "decision", "model": "dune/small"})
    *members, merge = server.requests
    assert {request.model for request in members} == {"acme/large", "bolt/large", "cora/medium"}
    assert all(f"Answer from {request.model}" in merge.text for request in members)
    assert "recommendation" in merge.text
    assert run.merged_output == "Answer from dune/small"
    assert sum(node.cost.usd_estimate for node in run.nodes) == pytest.approx(server.bill)


async def test_a_collective_merges_what_it_has_and_says_who_failed(ask, server):
    server.queue(Answer.error(403), model="acme/large")
    run = await ask(mode="collective", models=["acme/large", "bolt/large", "cora/medium"])
    assert run.merged_output == "Answer from bolt/large"
    assert "member-1 failed" in run.summary and "acme/large" in run.summary
    assert run.progress.failed_nodes == 1


async def test_a_check_keeps_answers_out_and_one_input_needs_no_merge(ask, server):
    run = await ask(mode="collective", check="assert 'bolt' in answer")
    assert (run.merged_output, len(server.requests)) == ("Answer from bolt/large", 3)
    assert statuses(run)["merge"] == "skipped"
    run = await ask(mode="collective", check="import sys; sys.exit(0)")
    assert (run.status, run.error_code, run.merged_output) == ("failed", "check_failed", None)


async def test_a_merge_fits_its_inputs_and_says_so(ask, server):
    server.models.append(listed_model("tiny/context", context=1000))
    server.queue("short and whole", model="acme/large")
    server.queue("é" * 6000, model="bolt/large")
    run = await ask(
        mode="collective", models="acme/large,bolt/large", merge={"model": "tiny/context"}
    )
    merge = server.requests[-1]
    assert "short and whole" in merge.text
    assert 1500 < len(merge.text.encode()) <= 2001
    assert "member-2 had to be cut" in run.summary


async def test_long_inputs_that_fit_are_not_cut(ask, server):
    server.queue("x" * 15_000, "y" * 15_000)
    run = await ask(mode="collective", collectiveCount=2)
    assert "x" * 15_000 in server.requests[-1].text
    assert run.data["notes"] == []


async def test_a_cascade_whose_check_passes_makes_one_call(ask, server):
    server.queue("4")
    run = await ask("2+2?", mode="cascade", check="assert int(answer) == 4")
    assert [request.model for request in server.requests] == ["acme/small"]
    assert (run.merged_output, run.data["check_passed"]) == ("4", True)
    assert statuses(run) == {"tier-1": "completed", "tier-2": "skipped"}


@pytest.mark.parametrize(("second", "passed"), [("4", True), ("6", False)])
async def test_a_cascade_gives_the_failure_to_the_stronger_model(ask, server, second, passed):
    server.queue("5", second)
    run = await ask("2+2?", mode="cascade", check="assert answer == '4', f'{answer} is off'")
    assert server.requests[1].model == "acme/large"
    assert "2+2?" in server.requests[1].text and "5 is off" in server.requests[1].text
    assert (run.merged_output, run.data["check_passed"]) == (second, passed)
    assert ("passed the check" in run.summary) == passed


@pytest.mark.parametrize(
    ("verdict", "final"),
    [("**Pass**: right", "cheap"), ("FAIL: it doesn't pass", "strong"), ("Hmm", "strong")],
)
async def test_without_a_check_a_cheap_judge_decides(ask, server, verdict, final):
    server.queue("cheap", verdict, "strong")
    run = await ask(mode="cascade", models=["dune/small", "bolt/large"])
    assert run.merged_output == final
    assert server.requests[1].model == "dune/small"


async def test_each_step_of_a_plan_sees_the_whole_task_and_earlier_results(ask, server):
    server.queue(
        'Sure:\n```json\n{"steps": ["do a", "do b", "do c"]}\n```', "A!", "B!", "C!", "all"
    )
    run = await ask("salt and pepper", mode="plan")
    assert all("salt and pepper" in request.text for request in server.requests)
    assert "A!" in server.requests[3].text and "B!" in server.requests[3].text
    assert run.merged_output == "all"
    assert [node.depends_on for node in run.nodes] == [
        [],
        ["split"],
        ["step-1"],
        ["step-2"],
        ["step-3"],
    ]


async def test_a_swarm_node_starts_as_soon_as_its_own_inputs_are_ready(ask, server):
    last_started = threading.Event()

    def script(request):
        if part_of(request) == "c":
            last_started.set()
        return Answer(
            f"result {part_of(request)}", gate=last_started if part_of(request) == "s" else None
        )

    server.script = script
    server.queue(graph(s="", a="", b="a", c="b"))
    run = await ask(mode="swarm")
    assert set(statuses(run).values()) == {"completed"}
    c = next(request for request in server.requests if part_of(request) == "c")
    assert "result b" in c.text and "result a" not in c.text


async def test_nodes_stay_within_the_parallel_limit(ask, make_app, server):
    server.script = lambda request: Answer("done", delay=0.1)
    server.queue(graph(a="", b="", c="", d="", e=""))
    await ask(mode="swarm", on=make_app(**server.settings, max_parallel_nodes_per_run=2))
    times = [request.received_at for request in server.requests[1:6]]
    assert all(later - earlier >= 0.1 for earlier, later in zip(times, times[2:], strict=False))


async def test_a_failed_subtask_skips_what_needs_it_and_fails_the_run(ask, server):
    server.script = lambda request: Answer.error(400) if part_of(request) == "a" else "fine"
    server.queue(graph(a="", b="", c="a"))
    run = await ask(mode="swarm")
    assert run.status == "failed" and "task-1 failed" in run.error
    assert list(statuses(run).values()) == [
        "completed",
        "failed",
        "completed",
        "skipped",
        "skipped",
    ]


async def test_an_invalid_graph_gets_one_correction_and_then_one_node(ask, server):
    server.queue(graph(a="b", b="a"), graph(a="z"), "whole")
    run = await ask(mode="swarm")
    assert "cycle" in server.requests[1].text
    assert run.merged_output == "whole"
    assert "unknown id" in run.summary and "one node" in run.summary


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (" \n", {}, "empty"),
        ("x" * (2**20 + 1), {}, "RUNWRIGHT_TASK_LIMIT"),
        ("t", {"mode": "turbo"}, "'swarm'"),
        ("t", {"models": ["acme/lage"]}, "Did you mean acme/large"),
        ("t", {"merge": {"model": "none/such"}}, "Unknown model"),
        ("t", {"max_usd": 5.01}, "MAX_USD_PER_RUN"),
        ("t", {"max_usd": float("nan")}, "finite"),
        ("t", {"collectiveCount": 6}, "collectiveCount"),
        ("t", {"check": "assert ("}, "not valid Python"),
        ("t", {"owner": "bob"}, "owner"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_bad_request_is_refused_before_anything_is_spent(
    ask, app, server, task, options, message
):
    with pytest.raises(InvalidInput, match=message):
        await ask(task, **options)
    assert (server.requests, await app.runs.recent("ada")) == ([], [])
