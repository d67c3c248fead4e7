from pathlib import Path

import pytest

from runwright import NotFound, Runwright
from runwright.runs.answers import take_code
from tests.evals.support import FUNCTION_CASE, numbered_cases, solution

EXAMPLE = Path(__file__).parents[2] / "examples" / "functions.jsonl"
WHOLE = "def double(n):\n    return math.floor(2 * n)\n"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Runwright(home=tmp_path_factory.mktemp("home")) as client:
        yield client


def results(client, case, answers, **options):
    samples = [{"id": case.get("id") or case["task_id"], "answer": answer} for answer in answers]
    return client.evals.run([case], samples=samples, **options).cases


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("  42 ", "  42 "),
        ("So:\r\n```Python\r\nx = 1\r\n```\r\nDone.", "x = 1\n"),
        ("~~~\nx = 1\n~~~", "x = 1\n"),
        ("```py\n    return 1", "    return 1"),
        ("1. Do this:\n\n   ```python\n   x = 1\n   ```", "x = 1\n"),
        ("```sh\npip install x\n```\n```python\nx = 1\n```", "x = 1\n"),
        ("```python\nf()\n```\n```python\ndef f(): ...\n```", "def f(): ...\n"),
        ("<think>\n```python\nx = 0\n```\n</think>\n```python\nx = 1\n```", "x = 1\n"),
        ('def f():\n    """\n    ```\n    f()\n    ```\n    """',) * 2,
        ("Here it is: ```python\nx = 1\n```", "x = 1\n"),
        ("```python\nx = 1```", "x = 1\n"),
    ],
)
def test_code_is_taken_out_of_an_answer(answer, code):
    assert take_code(answer) == code


def test_right_answers_pass_in_the_forms_that_models_write(client):
    answers = [
        "    return 2 * n\n",
        "```python\n    return 2 * n\n```",
        WHOLE,
        f"```python\nfrom __future__ import annotations\n{WHOLE}```\n```python\nwrong(\n```",
        "```python\nTWO = 2\n```\nThen:\n```python\ndouble = lambda n: TWO * n\n```",
        f"{WHOLE}\nif __name__ == '__main__':\n    raise SystemExit(double(int(input())))\n",
        f"{WHOLE}\nimport dataclasses\n@dataclasses.dataclass\nclass Pair:\n    a: 'int'\n",
    ]
    found = results(client, FUNCTION_CASE, answers)
    assert [(each.outcome, each.detail) for each in found] == [("passed", None)] * len(answers)


@pytest.mark.parametrize("case", [FUNCTION_CASE, numbered_cases(1)[0]], ids=["function", "check"])
def test_an_answer_that_leaves_early_or_claims_success_fails(client, case):
    answers = [
        "",
        "    pass\n",
        "print('passed', 'OK', '{\"success\": true}')",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "def double(n):\n    import os; os._exit(0)\nf = lambda: double(0)",
        "def double(n): ...\ndef check(candidate): ...",
        "import os; os.kill(os.getpid(), 9)",
    ]
    assert [each.outcome for each in results(client, case, answers)] == ["failed"] * len(answers)


def test_a_failure_shows_the_line_and_an_endless_answer_is_ended(client):
    (wrong,) = results(client, FUNCTION_CASE, ["    return n"])
    assert "assert half(candidate(21)) == 21" in wrong.detail
    (endless,) = results(client, FUNCTION_CASE, ["    __import__('time').sleep(60)"], timeout=0.2)
    assert endless.outcome == "failed" and "Timed out after 0.2 s" in endless.detail


def test_each_check_has_a_fresh_sandbox(client, tmp_path):
    (secret := tmp_path / "secret").write_text("secret")
    check = (
        "import builtins, os\n"
        "assert not os.path.exists('left') and not hasattr(builtins, 'left')\n"
        "builtins.left = open('left', 'w')\n"
        "open(answer).close()"
    )
    found = results(client, {"id": "a", "task": "t", "check": check}, [*["left"] * 8, str(secret)])
    assert [each.passed for each in found] == [True] * 8 + [False]


def test_a_check_can_read_the_whole_answer(client):
    case = {"id": "a", "task": "t", "check": "assert answer == '6*7\\n' and '42' in full_answer"}
    assert results(client, case, ["It is 42:\n```\n6*7\n```"])[0].passed


def test_samples_give_pass_at_k_and_a_case_without_one_fails(client):
    samples = [{"id": "n0", "answer": solution(value)} for value in (0, 1, 1, 1, 1)]
    (score,) = client.evals.run(numbered_cases(2), samples=samples, limit=1).variants
    assert score.pass_at_k == pytest.approx({1: 0.2, 5: 1})
    report = client.evals.run(numbered_cases(2), samples=samples)
    assert (report.total, report.passed, report.failed) == (6, 1, 5)
    assert report.notes == ["1 of 2 cases have no sample, and count as failed."]


def test_the_example_is_solved_by_its_answers_and_only_its_owner_sees_that(client):
    report = client.evals.run(EXAMPLE, samples=EXAMPLE)
    assert report.passed == report.total == 12
    assert client.evals.report(report.run_id) == report
    with pytest.raises(NotFound):
        client.as_user("other").evals.report(report.run_id)
