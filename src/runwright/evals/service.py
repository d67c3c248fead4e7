"""Evals, as a kind of run. Each attempt is a node, and its result is kept in the node."""

import asyncio
from collections.abc import Callable

from pydantic import BaseModel
from sqlalchemy import Connection, select

from runwright.errors import NotFound
from runwright.evals.baseline import read_baseline
from runwright.evals.files import FilePath
from runwright.evals.job import Job, Options, make_job
from runwright.evals.report import CaseResult, Report, Variant, count, summarize
from runwright.evals.runner import Runner, request_for
from runwright.evals.suite import Source
from runwright.evals.table import markdown
from runwright.operations.states import UNFINISHED
from runwright.rights import ENVIRONMENT, PROVIDER, Rights
from runwright.runs.context import RunContext
from runwright.runs.records import NewRun, NodeSpec, Outcome, Run, RunDetail
from runwright.runs.service import Runs
from runwright.sandbox.service import Sandbox
from runwright.settings import Settings
from runwright.store.database import Database
from runwright.store.presence import Presence
from runwright.store.tables.runs import runs

KIND = "eval"


class _Outline(BaseModel):
    """The run's `data`, from the moment that it begins."""

    suite: str = ""
    variants: list[Variant] = []
    answers_per_variant: int = 0
    notes: list[str] = []


class Evals:
    def __init__(
        self, settings: Settings, db: Database, presence: Presence, sandbox: Sandbox, runs: Runs
    ) -> None:
        self._settings = settings
        self._db = db
        self._presence = presence
        self._sandbox = sandbox
        self._runs = runs

    async def run(
        self,
        user: str,
        suite: Source,
        samples: Source | None,
        options: Options,
        baseline: FilePath | Report | None = None,
        on_start: Callable[[str, bool], None] | None = None,
    ) -> Report:
        """Runs an eval to its end. Cancelling this cancels it.

        If the same eval was left by a dead process with our rights, that one goes on instead.
        `on_start` gets the run's id, and whether it is such a one.
        """
        settings, earlier = self._settings, None
        job = await asyncio.to_thread(make_job, settings, suite, samples, options)
        if baseline is not None:
            earlier = await asyncio.to_thread(read_baseline, settings, baseline)
            earlier.partners([each.name for each in job.variants], {case.id for case in job.cases})
        await self._check_means(job)
        new = NewRun(
            KIND,
            f"Eval of {job.suite}: {'; '.join(variant.name for variant in job.variants)}",
            job.model_dump(mode="json"),
            max_usd=options.max_usd,
            timeout=settings.eval_timeout,
            needs=(*PROVIDER, *ENVIRONMENT),
        )
        abandoned = await self._abandoned(user, new)
        run_id = abandoned or (await self._runs.submit(user, new, here=True)).run_id
        if on_start:
            on_start(run_id, abandoned is not None)
        await self._runs.wait_or_cancel(user, run_id)
        report = await self.report(user, run_id)
        if earlier and report.status == "completed":
            report.comparisons = earlier.compare(report, settings.eval_significance)
        return report

    async def report(self, user: str, run_id: str) -> Report:
        """The results so far."""
        run = await self._runs.detail(user, run_id)
        if run.kind != KIND:
            raise NotFound(f"Run {run_id} is not an eval. `runwright runs show` shows it.")
        return _report(run)

    async def check_means(self, run: Run) -> None:
        await self._check_means(Job.model_validate(run.spec))

    async def execute(self, context: RunContext) -> Outcome:
        user, run_id, job = context.run.user, context.run.id, Job.model_validate(context.run.spec)
        outline = _Outline(
            suite=job.suite,
            variants=job.variants,
            answers_per_variant=job.answers_per_variant,
            notes=job.notes(),
        )
        await context.save(outline.model_dump(mode="json"))
        attempts = list(job.attempts())
        await context.add_nodes(
            [
                NodeSpec(id=each.node_id, kind="case", title=f"{each.case.id}: {each.variant.name}")
                for each in attempts
            ]
        )
        runner = Runner(self._settings, self._sandbox, self._runs, context, job)
        await runner.work_through(attempts)
        report = await self.report(user, run_id)
        if not (checked := report.passed + report.failed):
            error = "No answer could be checked."
            return Outcome("failed", markdown(report), error=error, error_code="no_answers")
        return Outcome(output=markdown(report), summary=f"{report.passed} of {checked} passed.")

    async def _check_means(self, job: Job) -> None:
        """Raises what would otherwise go wrong in every attempt: no key, no model, no jail."""
        if job.samples is None:
            for variant in job.variants:
                await self._runs.prepare(request_for(job, job.cases[0], variant))
        await self._sandbox.jail()

    async def _abandoned(self, user: str, new: NewRun) -> str | None:
        def find(connection: Connection) -> dict[str, str | None]:
            query = select(*runs.c["id", "executor", "spec", "rights"]).where(
                runs.c.status.in_(UNFINISHED),
                runs.c.owner == user,
                runs.c.kind == KIND,
            )
            rows = connection.execute(query.order_by(runs.c.created_at))
            ours = self._runs.router.rights
            return {
                row.id: row.executor
                for row in rows
                if row.spec == new.spec
                and (row.rights is None or Rights.from_json(row.rights) == ours)
            }

        same = await self._db.read(find)
        lost = await self._presence.abandoned(same)
        return next((run for run, process in same.items() if process is None or run in lost), None)


def _report(run: RunDetail) -> Report:
    outline = _Outline.model_validate(run.data)
    results = [CaseResult.model_validate(node.detail) for node in run.nodes if node.detail]
    counts = count(results, outline.answers_per_variant * len(outline.variants))
    counts.cost_usd = run.cost.usd_estimate  # With that of unfinished attempts.
    return Report(
        **dict(counts),
        run_id=run.run_id,
        suite=outline.suite,
        status=run.status,
        error=run.error,
        notes=outline.notes,
        variants=[
            summarize(variant, results, outline.answers_per_variant) for variant in outline.variants
        ],
        cases=results,
    )
