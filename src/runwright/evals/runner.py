"""Makes and scores an eval's answers. Each answer is a child run, so a crash doesn't repeat it."""

import asyncio
import dataclasses
import functools
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from runwright.errors import DatabaseDown, RunwrightError
from runwright.evals.report import CaseOutcome, CaseResult, Variant
from runwright.evals.spec import CaseAttempt, EvalSpec
from runwright.evals.suite import Case, CheckedCase, FunctionCase
from runwright.json_values import JsonObject
from runwright.runs.answers import check_variables, code_blocks
from runwright.runs.context import RunContext
from runwright.runs.lifecycle import Superseded
from runwright.runs.records import NodeEnd, NodeStatus, RunDetail
from runwright.runs.request import RunRequest, parse_request
from runwright.runs.service import Runs
from runwright.sandbox.broker import Broker
from runwright.sandbox.output import cause_of, clip
from runwright.sandbox.service import Sandbox
from runwright.settings.evals import EvalSettings

DETAIL_CHARACTERS = 1000
STATUSES: dict[CaseOutcome, NodeStatus] = {
    "passed": "completed",
    "failed": "failed",
    "error": "failed",
    "skipped": "skipped",
}
# The answer gets a module of its own, so that its `if __name__ == "__main__":` block doesn't run.
FUNCTION_TEST = """\
import linecache, sys
scope = vars(sys.modules.setdefault("answer", type(sys)("answer")))
for name, source in sources.items():
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    exec(compile(source, name, "exec"), scope)
scope["check"](scope[entry_point])
"""


def request_for(spec: EvalSpec, case: Case, variant: Variant) -> RunRequest:
    """Builds the request of the run that makes an answer. It never has the scoring check."""
    options = {
        "mode": variant.mode,
        "models": variant.models,
        "max_tokens": spec.options.max_tokens,
        "check": _cascade_check(case) if variant.mode == "cascade" else None,
    }
    return parse_request(case.task, options)


@dataclasses.dataclass
class EvalRunner:
    settings: EvalSettings
    sandbox: Sandbox
    runs: Runs
    context: RunContext
    spec: EvalSpec
    _out_of_money: str | None = None

    def __post_init__(self) -> None:
        self._workers = self.settings.eval_workers or _cores()
        self._check_slots = asyncio.Semaphore(self._workers)

    async def work_through(self, attempts: Sequence[CaseAttempt]) -> None:
        # While one sample's result is being stored, another takes its slot.
        for_samples, for_models = 2 * self._workers, self.settings.max_parallel_nodes_per_run
        waiting = iter(attempts)
        async with asyncio.TaskGroup() as group:
            for _ in range(for_models if self.spec.samples is None else for_samples):
                group.create_task(self._work(waiting))

    async def _work(self, waiting: Iterator[CaseAttempt]) -> None:
        asks_models = self.spec.samples is None
        for attempt in waiting:
            work = functools.partial(self._attempt, attempt)
            slow = asks_models and not self._out_of_money
            await self.context.node(attempt.node_id, work, None, show_start=slow)

    async def _attempt(self, attempt: CaseAttempt) -> NodeEnd[None]:
        """Makes and checks one answer. Reports read the result from the node's `detail`."""
        if self.spec.samples is None:
            result = await self._make_and_check(attempt)
        elif samples := self.spec.samples[attempt.case.id]:
            result = await self._check(attempt, samples[attempt.number - 1])
        else:
            result = _result(attempt, "failed", "There is no sample for this case.")
        error = result.detail and cause_of(result.detail, DETAIL_CHARACTERS)
        return NodeEnd(None, STATUSES[result.outcome], error=error, detail=result.model_dump())

    async def _make_and_check(self, attempt: CaseAttempt) -> CaseResult:
        if self._out_of_money:
            return _result(attempt, "skipped", self._out_of_money)
        request = request_for(self.spec, attempt.case, attempt.variant)
        try:
            child = await self.context.child(attempt.node_id, request, attempt.node_id)
        except (Superseded, DatabaseDown):
            raise
        except RunwrightError as refusal:
            return _result(attempt, "error", str(refusal))
        made = await self.runs.detail(self.context.run.user, child.run_id)
        if made.status == "completed" and made.merged_output is not None:
            result = await self._check(attempt, made.merged_output)
        elif made.error_code == "budget_exceeded":
            self._out_of_money = made.error
            result = _result(attempt, "skipped", made.error)
        else:
            result = _result(attempt, "error", made.error)
        result.run_id, result.cut_off = made.run_id, made.data.get("cut_off", False)
        result.cost_usd, result.seconds = made.cost.usd_estimate, _seconds(made)
        return result

    async def _check(self, attempt: CaseAttempt, answer: str) -> CaseResult:
        """Scores an answer in a fresh sandbox. It passes only if the check runs to its end."""
        judge_failed = False

        async def spawn(task: str, options: JsonObject) -> str:
            nonlocal judge_failed
            try:
                return await self.context.spawn(task, options, attempt.node_id)
            except RunwrightError:
                judge_failed = True
                raise

        # As in a cascade, a check may ask a model. It gets no tools, since it may run the answer.
        broker = Broker(self.context.run.user, spawn=spawn)
        program, variables = _scoring_program(attempt.case, answer)
        async with self._check_slots:
            checked = await self.sandbox.run_program(
                program, broker=broker, variables=variables, timeout=self.spec.options.timeout
            )
        outcome: CaseOutcome = (
            "passed" if checked.success else "error" if judge_failed else "failed"
        )
        return _result(attempt, outcome, checked.error, seconds=checked.duration_ms / 1000)


def _scoring_program(case: Case, answer: str) -> tuple[str, JsonObject]:
    """Returns the program that scores an answer, and its variables."""
    if isinstance(case, CheckedCase):
        return case.check, check_variables(answer, as_code=True)
    sources = _solution(case, answer) | {"test.py": case.test}
    return FUNCTION_TEST, {"sources": sources, "entry_point": case.entry_point}


def _cascade_check(case: Case) -> str | None:
    """Returns the case's public check, with `answer` set as it is for the scoring check."""
    if not case.public_check or not case.public_check.strip():
        return None
    return f"answer = code\n{textwrap.dedent(case.public_check)}"


def _solution(case: FunctionCase, answer: str) -> dict[str, str]:
    """Returns the files that define the function. An answer is all of it, or only its body."""
    definition = re.compile(rf"^(def {case.entry_point}\b|{case.entry_point} *=)", re.MULTILINE)
    blocks = code_blocks(answer)
    last = next((n for n, block in enumerate(blocks) if definition.search(block)), None)
    code = blocks[0] if last is None else "\n".join(blocks[: last + 1])
    if last is None or code.lstrip("\r\n").startswith((" ", "\t")):
        return {"answer.py": case.prompt + code}
    # The prompt still runs: it may hold imports, and helpers that the test needs.
    body = "\n    pass" if case.prompt.rstrip().endswith(":") else ""
    return {"prompt.py": case.prompt + body, "answer.py": code}


def _result(
    attempt: CaseAttempt, outcome: CaseOutcome, detail: str | None, **more: Any
) -> CaseResult:
    return CaseResult(
        id=attempt.case.id,
        variant=attempt.variant.name,
        attempt=attempt.number,
        outcome=outcome,
        detail=detail and clip(detail.strip(), DETAIL_CHARACTERS),
        **more,
    )


def _seconds(run: RunDetail) -> float:
    """Times a run from its first node, which leaves out what a process loads for its first run."""
    started = min((node.started_at for node in run.nodes if node.started_at), default=None)
    return (run.finished_at - started).total_seconds() if started and run.finished_at else 0


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
