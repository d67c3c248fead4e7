"""The planner, for every door. A task is a run of the kind `agent`."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator
from typing import Any

from pydantic_core import to_jsonable_python

from runwright.errors import InvalidInput, LimitExceeded, RunwrightError
from runwright.models.accounts import Spend
from runwright.models.chat import BYTES_PER_TOKEN
from runwright.models.picker import Needs
from runwright.models.service import Models
from runwright.notebooks.service import Notebooks
from runwright.planner import results
from runwright.planner.budget import Budget
from runwright.planner.legacy_rights import check_legacy_rights
from runwright.planner.notebook import TaskNotebook
from runwright.planner.prompt import Conversation, opening
from runwright.planner.records import KIND, Step, TaskResult
from runwright.planner.samples import one_line, sample, size_of
from runwright.planner.task import Ending, Task
from runwright.runs.context import RunContext
from runwright.runs.records import UNFINISHED, CreatedRun, NewRun, Outcome, Run
from runwright.runs.service import Runs
from runwright.sandbox.service import Sandbox
from runwright.settings import Settings
from runwright.store.database import Database
from runwright.tools.service import Tools

SUMMARY_WIDTH = 200
JOURNALED_BYTES = 2000


class Planner:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        models: Models,
        tools: Tools,
        sandbox: Sandbox,
        notebooks: Notebooks,
        runs: Runs,
    ) -> None:
        self._settings = settings
        self._db = db
        self._models = models
        self._tools = tools
        self._sandbox = sandbox
        self._notebooks = notebooks
        self._runs = runs

    async def submit(
        self, user: str, task: str, budget: Budget | None = None, context: Any = None
    ) -> CreatedRun:
        """Queues a task that outlives this process. One that could not start is refused."""
        new = self._new_run(task, budget, context)
        if self._settings.serve_runs:  # Otherwise only the workers need a key.
            await self._choose_models(task)
        return await self._runs.submit(user, new)

    @contextlib.asynccontextmanager
    async def running(
        self, user: str, task: str, budget: Budget | None = None, context: Any = None
    ) -> AsyncIterator[str]:
        """Starts a task in this process, and gives its run's id. Leaving early cancels it."""
        new = dataclasses.replace(self._new_run(task, budget, context), resumable=False)
        run_id = (await self._runs.submit(user, new, here=True)).run_id
        try:
            yield run_id
        except BaseException:
            with contextlib.suppress(RunwrightError):
                await self._runs.cancel(user, run_id)
            raise

    async def solve(
        self, user: str, task: str, budget: Budget | None = None, context: Any = None
    ) -> TaskResult:
        """Runs a task in this process. A failure of the model or a tool is a result."""
        async with self.running(user, task, budget, context) as run_id:
            await self._runs.wait(user, run_id)
        return await self.result(user, run_id)

    async def result(self, user: str, run_id: str, *, outputs: bool = True) -> TaskResult:
        """What the task has done so far. Without `outputs`, `raw_outputs` is left empty."""
        return await self._db.read(results.read_result, user, run_id, outputs)

    async def follow(self, user: str, run_id: str) -> AsyncIterator[Step]:
        """Each step as it finishes, in whichever process, until the task ends."""
        # Whoever waits for a run also takes it over if its process has died.
        waiting = asyncio.create_task(self._runs.wait(user, run_id))
        seen = set()
        try:
            async for _ in self._runs.changes(run_id):
                task = await self.result(user, run_id, outputs=False)
                for step in task.steps:
                    if step.is_finished and step.id not in seen:
                        seen.add(step.id)
                        yield step
                if task.status not in UNFINISHED:
                    return
        finally:
            waiting.cancel()
            await asyncio.gather(waiting, return_exceptions=True)

    async def spent(self, user: str | None) -> Spend:
        """What a user's stored tasks have cost. With None, everybody's."""
        return await self._db.read(results.read_spend, user)

    async def can_serve(self, run: Run) -> bool:
        if needed := run.spec.get("equipment"):
            check_legacy_rights(self._settings, self._tools, run.user, needed)
        return bool(await self._choose_models(run.task))

    async def execute(self, context: RunContext) -> Outcome:
        run = context.run
        budget = Budget(**run.spec["budget"])
        notebook = TaskNotebook(self._settings, self._notebooks, run)
        await notebook.create()
        data: dict[str, Any] = {"notebook_id": notebook.id}
        await context.save(data)
        ending = await self._work(context, budget, notebook)
        await notebook.add_ending(ending.text, success=not ending.error_code)
        usage = (await self.result(run.user, run.id, outputs=False)).budget_usage
        usage.exhausted |= {ending.limit: True} if ending.limit else {}
        data |= {"limit": ending.limit, "budget_usage": usage.model_dump()}
        if ending.error_code is None:
            summary = one_line(ending.text, SUMMARY_WIDTH)
            return Outcome(output=ending.text, summary=summary, data=data)
        # A run of any kind that its budget stops counts as canceled.
        return Outcome(
            "canceled" if ending.limit else "failed",
            error=ending.text,
            error_code=ending.error_code,
            data=data,
        )

    async def _work(self, context: RunContext, budget: Budget, notebook: TaskNotebook) -> Ending:
        run, settings = context.run, self._settings
        try:
            models = await context.step("models", lambda: self._choose_models(run.task), list[str])
            room = (await self._models.catalogue.get(models[0])).context_tokens
        except RunwrightError as error:
            has_key = self._models.provider.configured
            return Ending(str(error), "model_failed" if has_key else "planner_llm_disabled")
        toolbox = self._tools.for_user(run.user)
        first = opening(run.task, run.spec["context"], budget, await toolbox.module_names())
        # Half of a small model's context is left for the instructions, the task and the reply.
        history_limit = settings.planner_history_limit
        history_limit = min(history_limit, room * BYTES_PER_TOKEN // 2) if room else history_limit
        shorten = functools.partial(sample, limit=JOURNALED_BYTES)
        return await Task(
            context=context,
            sandbox=self._sandbox,
            toolbox=toolbox,
            journal=await toolbox.open_journal([run.id], shorten=shorten, fence=context.fence),
            notebook=notebook,
            conversation=Conversation(first, history_limit),
            models=models,
            budget=budget,
            result_limit=min(settings.planner_result_limit, history_limit // 3),
            calls_per_reply=settings.planner_calls_per_reply,
            outputs=await self._db.read(results.read_outputs, run.user, run.id),
        ).run()

    async def _choose_models(self, task: str) -> list[str]:
        self._models.provider.require()
        if named := self._settings.planner_model:
            return [(await self._models.catalogue.get(model)).id for model in named]
        return [pick.model for pick in await self._models.pick(Needs(task, tools=True), spares=1)]

    def _new_run(self, task: str, budget: Budget | None, context: Any) -> NewRun:
        if not isinstance(task, str) or not task.strip():
            raise InvalidInput("The task is empty, or is not text. Say what you want done.")
        if not isinstance(budget := budget or Budget(), Budget):
            raise InvalidInput("The budget must be a Budget, as in Budget(max_steps=5).")
        usd = min(budget.max_llm_cost_usd, self._settings.max_usd_per_run)
        try:
            context = to_jsonable_python(context, fallback=str, inf_nan_mode="null")
        except ValueError as error:
            raise InvalidInput(f"The extra context must be JSON data: {error}.") from None
        if size_of(context) > (limit := self._settings.task_limit):
            raise LimitExceeded(
                f"The extra context is larger than {limit.human_readable()} "
                "(RUNWRIGHT_TASK_LIMIT). Shorten it, or let a tool supply it."
            )
        spec = {
            "budget": vars(dataclasses.replace(budget, max_llm_cost_usd=usd)),
            "context": context,
        }
        return NewRun(KIND, task, spec, max_usd=usd)
