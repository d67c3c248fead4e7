"""Judges one answer, in a fresh sandbox. It passes only if the check runs to its end."""

import re
import textwrap

from runwright.evals.suite import Case, CheckedCase, FunctionCase
from runwright.json_values import JsonObject
from runwright.runs.checks import check_variables
from runwright.runs.fenced import code_blocks
from runwright.sandbox.broker import Broker
from runwright.sandbox.results import PlanResult
from runwright.sandbox.service import Sandbox

# The answer gets a module of its own, so that its `if __name__ == "__main__":` block doesn't run.
FUNCTION_TEST = """\
import linecache, sys
scope = vars(sys.modules.setdefault("answer", type(sys)("answer")))
for name, source in sources.items():
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    exec(compile(source, name, "exec"), scope)
scope["check"](scope[entry_point])
"""


async def score(
    sandbox: Sandbox, broker: Broker, case: Case, answer: str, timeout: float | None
) -> PlanResult:
    variables: JsonObject
    if isinstance(case, CheckedCase):
        program, variables = case.check, check_variables(answer, as_code=True)
    else:
        program, sources = FUNCTION_TEST, _solution(case, answer) | {"test.py": case.test}
        variables = {"sources": sources, "entry_point": case.entry_point}
    return await sandbox.run_program(program, broker=broker, variables=variables, timeout=timeout)


def cascade_check(case: Case) -> str | None:
    """The public check, with the variables that the scoring check has."""
    if not case.public_check or not case.public_check.strip():
        return None
    return f"answer = code\n{textwrap.dedent(case.public_check)}"


def _solution(case: FunctionCase, answer: str) -> dict[str, str]:
    """An answer is the whole function, or goes on where the prompt stops."""
    definition = re.compile(rf"^(def {case.entry_point}\b|{case.entry_point} *=)", re.MULTILINE)
    blocks = code_blocks(answer)
    last = next((n for n, block in enumerate(blocks) if definition.search(block)), None)
    code = blocks[0] if last is None else "\n".join(blocks[: last + 1])
    if last is None or code.lstrip("\r\n").startswith((" ", "\t")):
        return {"answer.py": case.prompt + code}
    # The prompt still runs: it may hold imports, and helpers that the test needs.
    body = "\n    pass" if case.prompt.rstrip().endswith(":") else ""
    return {"prompt.py": case.prompt + body, "answer.py": code}
