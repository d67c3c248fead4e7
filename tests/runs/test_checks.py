import pytest

from runwright import InvalidInput
from runwright.runs.answers import wants_code


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ("exec(answer, {})", True),
        ("  import json\r\n\r\n  json.loads(answer.strip())", True),
        ("assert 'Paris' in answer", False),
        ("exec(code); assert 'because' in answer", False),
        ("exec(answer.split('```')[1])", False),
        ("answer = answer.split('```')[1]\nexec(answer)", False),
    ],
)
def test_only_a_check_that_runs_the_answer_as_it_comes_gets_its_code(check, expected):
    assert wants_code(check) is expected


@pytest.mark.anyio
async def test_a_check_from_an_eval_works_in_a_cascade(ask, server):
    with pytest.raises(InvalidInput, match="outside function"):
        await ask(check="return True")
    server.queue("Because:\n```python\nx = 1\n```")
    check = "\ufeffexec(answer)\nassert x == 1 and 'Because' in full_answer"
    run = await ask(mode="cascade", check=check)
    assert run.data["check_passed"] and len(server.requests) == 1
