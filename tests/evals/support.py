import json
import re

from runwright.testing import Answer

FUNCTION_CASE = {
    "task_id": "Double/0",
    "prompt": 'import math\n\n\ndef half(n):\n    return n / 2\n\n\ndef double(n):\n    """2n"""\n',
    "entry_point": "double",
    "test": "def check(candidate):\n    assert half(candidate(21)) == 21\n",
}


def numbered_cases(count):
    """Case n asks for a function that gives n."""
    return [
        {
            "id": f"n{n}",
            "task": f"Write f() for number {n}.",
            "check": f"exec(answer)  # hidden\nassert f() == {n}",
            "public_check": f"exec(answer)\nassert f() >= {n}",
        }
        for n in range(count)
    ]


def solution(n):
    return f"def f():\n    return {n}\n"


def number_in(request):
    return int(re.search(r"number (\d+)", request.text)[1])


def solve(request):
    """The small model gets only even numbers right."""
    n = number_in(request)
    value = -1 if request.model == "acme/small" and n % 2 else n
    return Answer(f"Here it is:\n\n```python\n{solution(value)}```\nGood luck.")


def write_lines(path, objects):
    path.write_text("".join(f"{json.dumps(each)}\n" for each in objects))
    return path
