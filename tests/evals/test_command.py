import asyncio
import json
import subprocess
import threading
from collections import Counter

import pytest

from runwright.evals.job import parse_options
from runwright.testing import Answer
from tests.evals.support import number_in, numbered_cases, solution, solve, write_lines
from tests.runs.test_recovery import called
from tests.support.server import RUNWRIGHT, environment, eventually, run_cli


@pytest.fixture
def suite(tmp_path):
    return write_lines(tmp_path / "suite $a_$.jsonl", numbered_cases(8))


def test_a_baseline_gates_a_change(home, suite, tmp_path):
    def score(right, *flags):
        answers = [{"id": f"n{n}", "answer": solution(n if n < right else -1)} for n in range(8)]
        samples = write_lines(tmp_path / "samples.jsonl", answers)
        return run_cli(home, "eval", suite, "--samples", samples, *flags)

    first = score(7, "--json")
    result = json.loads(first.stdout)
    assert (first.returncode, result["total"], result["passed"]) == (0, 8, 7)
    assert [case["outcome"] for case in result["cases"]] == ["passed"] * 7 + ["failed"]
    (baseline := tmp_path / "baseline.json").write_text(first.stdout, encoding="utf-8-sig")

    assert score(6, "--baseline", baseline).returncode == 0
    fallen = score(1, "--baseline", baseline, "--plot", tmp_path / "plot.SVG")
    assert fallen.returncode == 1
    assert fallen.stdout.splitlines()[1].split()[:6] == [
        "samples",
        "1/8",
        "12.5%",
        "2.2%",
        "to",
        "47.1%",
    ]
    assert "a significant fall" in fallen.stdout and "n1, n2, n3, n4, n5, n6" in fallen.stdout
    assert suite.name in (tmp_path / "plot.SVG").read_text()


@pytest.mark.parametrize(
    ("flag", "cause"), [("--plot", ".png, .svg or .pdf"), ("--baseline", "not an eval's result")]
)
def test_a_bad_file_is_refused_before_anything_is_spent(home, server, suite, flag, cause):
    refused = run_cli(home, "eval", suite, flag, suite, **server.settings)
    assert refused.returncode == 2 and cause in refused.stderr
    assert not server.requests


@pytest.mark.anyio
@pytest.mark.parametrize("heir", ["command", "worker"])
async def test_after_a_kill_it_goes_on_without_paying_again(home, server, suite, make_app, heir):
    reached, killed = threading.Event(), threading.Event()

    def script(request):
        if number_in(request) == 5 and request.model == "acme/large" and not killed.is_set():
            reached.set()
            return Answer.hang()
        return solve(request)

    server.script = script
    arguments = ["eval", suite, "--mode", "cascade", "--model", "acme/small,acme/large", "--json"]
    settings = {"max_parallel_nodes_per_run": 1, **server.settings}
    with subprocess.Popen([*RUNWRIGHT, *arguments], env=environment(home, **settings)) as process:
        try:
            assert reached.wait(90)
        finally:
            process.kill()
    killed.set()

    app = make_app(**settings)
    if heir == "command":
        again = run_cli(home, *arguments, **settings)
        assert again.returncode == 0 and "Resuming" in again.stderr
    else:
        await app.runs.start()
    user = app.settings.user
    await eventually(lambda: app.runs.recent(user, status="completed"))
    (run,) = await app.runs.recent(user)
    report = await app.evals.report(user, run.run_id)
    assert report.passed == 8 and report.cost_usd >= server.bill
    assert "| 8/8 | 100.0% |" in (await app.runs.result(user, run.run_id)).merged_output
    asked = Counter((number_in(request), request.model) for request in server.requests)
    assert [call for call, times in asked.items() if times > 1] == [(5, "acme/large")]


@pytest.mark.anyio
async def test_an_eval_left_with_other_rights_is_not_resumed(server, suite, make_app):
    server.queue(Answer.hang())
    options = parse_options(limit=1)
    first = make_app(**server.settings)
    left = asyncio.create_task(first.evals.run("ada", suite, None, options))
    await called(server, 1)
    await first.runs.aclose()
    try:
        report = await make_app(**server.settings, read_only=True).evals.run(
            "ada", suite, None, options
        )
        statuses = [run.status for run in await first.runs.recent("ada")]
        assert (report.total, statuses) == (1, ["completed", "queued"])
    finally:
        left.cancel()
        await asyncio.wait([left])
