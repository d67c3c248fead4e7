"""The planner's service, which every interface calls. A task is a run of the kind `agent`."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator
from itertools import pairwise
from typing import Any, TypedDict, Unpack

from pydantic_core import to_jsonable_python

from runwright.concurrency import alongside
from runwright.errors import Conflict, InvalidInput, LimitExceeded, RunwrightError, Unavailable
from runwright.gate.run_journal import RunJournal
from runwright.json_values import JsonObject
from runwright.models.accounts import Spend
from runwright.models.chat import ModelFailed
from runwright.models.picker import Needs
from runwright.models.prices import Price
from runwright.models.service import Models
from runwright.notebooks.service import Notebooks
from runwright.operations.states import UNFINISHED
from runwright.planner import results
from runwright.planner.actions import Actions
from runwright.planner.budget import Budget
from runwright.planner.conversation import Conversation
from runwright.planner.instructions import TaskSetup, describe_limits, describe_world, history_limit
from runwright.planner.loop import TaskEnding, TaskLoop
from runwright.planner.notebook import TaskNotebook
from runwright.planner.records import KIND, Step, TaskRecord, TaskResult
from runwright.planner.report import failed_calls, report_of
from runwright.planner.samples import one_line, sample, size_of
from runwright.planner.saving.repair import MAX_TRIES, Repaired, ToolRepair
from runwright.planner.saving.writer import MAX_REPLIES, Checked, ToolWriter, signatures_of
from runwright.runs.context import RunContext
from runwright.runs.records import CreatedRun, NewRun, Outcome, Run
from runwright.runs.service import Runs
from runwright.sandbox.broker import Broker
from runwright.sandbox.service import Sandbox
from runwright.saved.records import NewSchedule, NewTool, SaveResult
from runwright.saved.service import SavedTools
from runwright.settings.planner import PlannerSettings
from runwright.store.database import Database
from runwright.tools.service import Tools
from runwright.work import current_rights

SUMMARY_WIDTH = 200
JOURNALED_BYTES = 2000
LIST_PACKAGES = """\
from importlib.metadata import distributions
return sorted({each.name for each in distributions() if each.name})"""


class TaskOptions(TypedDict, total=False):
    continue_run_id: str | None
    """The id of an ended task, whose steps, outputs and journal the new task gets."""
    can_ask: bool
    """Whether the model is offered `ask_user`."""


class Planner:
    def __init__(
        self,
        settings: PlannerSettings,
        db: Database,
        models: Models,
        tools: Tools,
        sandbox: Sandbox,
        notebooks: Notebooks,
        runs: Runs,
        saved: SavedTools,
    ) -> None:
        self._settings = settings
        self._db = db
        self._models = models
        self._tools = tools
        self._sandbox = sandbox
        self._notebooks = notebooks
        self._runs = runs
        self._saved = saved

    async def submit(
        self,
        user: str,
        task: str,
        budget: Budget | None = None,
        context: Any = None,
        **options: Unpack[TaskOptions],
    ) -> CreatedRun:
        """Queues a task that outlives this process. Refuses one that could not start."""
        new = await self._new_run(user, task, budget, context, options)
        if self._settings.serve_runs:  # Otherwise only the workers need a key.
            await self._choose_models(task)
        return await self._runs.submit(user, new)

    @contextlib.asynccontextmanager
    async def running(
        self,
        user: str,
        task: str,
        budget: Budget | None = None,
        context: Any = None,
        **options: Unpack[TaskOptions],
    ) -> AsyncIterator[str]:
        """Starts a task in this process, and gives its run's id. Leaving early cancels it."""
        new = await self._new_run(user, task, budget, context, options)
        async with self._running_here(user, new) as run_id:
            yield run_id

    async def solve(
        self,
        user: str,
        task: str,
        budget: Budget | None = None,
        context: Any = None,
        **options: Unpack[TaskOptions],
    ) -> TaskResult:
        """Runs a task in this process. A failure of the model or a tool is in the result."""
        async with self.running(user, task, budget, context, **options) as run_id:
            await self._runs.wait(user, run_id)
        return await self.result(user, run_id)

    async def save(
        self,
        user: str,
        run_id: str,
        name: str,
        *,
        description: str | None = None,
        example: JsonObject | None = None,
        uses: list[str] | None = None,
        max_usd: float | None = None,
        schedule: NewSchedule | None = None,
    ) -> SaveResult:
        """Has the model turn a finished task into a tool, in a run of its own, and saves that."""
        await self._saved.check_name(user, name)
        chain = await self._db.read(results.read_chain, user, run_id.strip())
        task = await self.result(user, chain[-1], outputs=False)
        if not task.success:
            raise Conflict(
                f"Task {task.run_id} did not finish, so it can't be saved. Continue it first."
            )
        usd = Budget.max_llm_cost_usd if max_usd is None else max_usd
        calls = MAX_REPLIES * task.budget_usage.max_tool_calls
        budget = Budget(MAX_REPLIES, calls, MAX_REPLIES, usd)
        new = await self._new_run(user, f"Write the tool {name}", budget, None, {})
        new.spec["saves"] = chain
        async with self._running_here(user, new) as writing_id:
            await self._runs.wait(user, writing_id)
        written = await self.result(user, writing_id, outputs=False)
        if not written.success:
            raise RunwrightError(
                f"{name} was not saved. {written.error}\nSee `runwright runs show {writing_id}`."
            )
        checked = Checked(**written.steps[-1].output)
        rights = checked.uses if uses is None else uses
        tool = NewTool(
            name, written.final_summary, description, example, rights, task.run_id, schedule
        )
        saved = await self._saved.save(user, tool, by_model=True)
        if example is not None:
            return saved.model_copy(update={"notes": checked.doubts + saved.notes})
        return saved.model_copy(
            update={"notes": checked.notes + saved.notes, "example_result": checked.result}
        )

    async def repair(
        self,
        user: str,
        name: str,
        *,
        hint: str | None = None,
        max_usd: float = Budget.max_llm_cost_usd,
        max_tries: int = MAX_TRIES,
    ) -> Repaired:
        """Has the model mend a saved tool, in a run of its own. Its code becomes a proposal."""
        tool = await self._saved.get(user, name)
        if tool.is_notebook:
            raise InvalidInput(f"{tool.name} is a notebook. Have an agent mend it, with tool_get.")
        if max_tries < 1:
            raise InvalidInput("A repair needs at least one try.")
        self._models.provider.require()
        budget = Budget(max_tries, 0, max_tries, max_usd)
        new = await self._new_run(user, f"Mend the tool {tool.name}", budget, hint, {})
        new.spec["repairs"] = [tool.name, tool.version]
        async with self._running_here(user, new) as run_id:
            await self._runs.wait(user, run_id)
        done = await self.result(user, run_id, outputs=False)
        proposal = (
            await self._saved.propose(user, tool, done.final_summary) if done.success else None
        )
        return Repaired(run_id=run_id, cost=done.cost, proposal=proposal, error=done.error)

    async def result(self, user: str, run_id: str, *, outputs: bool = True) -> TaskResult:
        """Reads what a task has done so far. Without `outputs`, `raw_outputs` is left empty."""
        return await self._db.read(results.read_result, user, run_id, outputs)

    async def follow(self, user: str, run_id: str) -> AsyncIterator[Step]:
        """Yields each step as it finishes, in whichever process, until the task ends."""
        seen = set()
        # Waiting for the run lets this process take it over if its own process has died.
        async with alongside(self._runs.wait(user, run_id)):
            async for _ in self._runs.changes(run_id):
                task = await self.result(user, run_id, outputs=False)
                for step in task.steps:
                    if step.is_finished and step.id not in seen:
                        seen.add(step.id)
                        yield step
                if task.status not in UNFINISHED:
                    return

    async def spent(self, user: str | None) -> Spend:
        """Adds up what a user's stored tasks have cost. With None, it counts all users."""
        return await self._db.read(results.read_spend, user)

    async def check_means(self, run: Run) -> None:
        await self._choose_models(run.task)

    async def execute(self, context: RunContext) -> Outcome:
        run = context.run
        if "saves" in run.spec:
            return await self._write_tool(context)
        if "repairs" in run.spec:
            return await self._repair_tool(context)
        chain = [*run.spec.get("continues", []), run.id]
        tasks = await self._db.read(results.read_tasks, run.user, chain)
        notebook = TaskNotebook(self._settings, self._notebooks, run)
        await notebook.create(tasks)
        data: dict[str, Any] = {"notebook_id": notebook.id}
        await context.save(data)
        try:
            setup = await context.step("setup", lambda: self._set_up(run, tasks), TaskSetup)
        except ModelFailed as error:
            has_key = self._models.provider.configured
            ending = TaskEnding(str(error), "model_failed" if has_key else "planner_llm_disabled")
        else:
            ending = await (await self._open_task(context, tasks, notebook, setup)).run()
        done = await self.result(run.user, run.id, outputs=False)
        report = report_of(done.steps) if ending.limit else None
        text = "\n\n".join(filter(None, [ending.text, report]))
        await notebook.add_ending(text, success=not ending.error_code)
        done.budget_usage.exhausted |= {ending.limit: True} if ending.limit else {}
        data |= {"limit": ending.limit, "budget_usage": done.budget_usage.model_dump()}
        data |= {"failed_calls": failed_calls(done.steps)}
        if ending.error_code is None:
            summary = one_line(ending.text, SUMMARY_WIDTH)
            return Outcome(output=ending.text, summary=summary, data=data)
        # A run of any kind that its budget stops counts as canceled.
        return Outcome(
            "canceled" if ending.limit else "failed",
            output=report,
            error=ending.text,
            error_code=ending.error_code,
            data=data,
        )

    @contextlib.asynccontextmanager
    async def _running_here(self, user: str, new: NewRun) -> AsyncIterator[str]:
        new = dataclasses.replace(new, resumable=False)
        run_id = (await self._runs.submit(user, new, here=True)).run_id
        try:
            yield run_id
        except BaseException:
            with contextlib.suppress(RunwrightError):
                await self._runs.cancel(user, run_id)
            raise

    async def _write_tool(self, context: RunContext) -> Outcome:
        run, chain = context.run, context.run.spec["saves"]
        tasks = await self._db.read(results.read_tasks, run.user, chain)
        return await ToolWriter(
            self._runs.router.rights,
            self._settings.plan_packages,
            context,
            self._saved,
            self._tools.for_user(run.user),
            await self._set_up(run, tasks),
            tasks,
            task_journal=await self._open_journal(context, chain),
            journal=await self._open_journal(context, [run.id]),
        ).run()

    async def _repair_tool(self, context: RunContext) -> Outcome:
        run, saved = context.run, self._saved
        tool = await saved.get(run.user, *run.spec["repairs"])
        setup = await self._set_up(run, await self._db.read(results.read_tasks, run.user, [run.id]))
        signatures = await signatures_of(self._tools.for_user(run.user), tool.uses)
        overview = await saved.overview(run.user, tool.name)
        rights = current_rights(self._runs.router.rights)
        repair = ToolRepair(context, saved, setup, tool, overview, signatures, rights)
        return await repair.run(run.spec["context"], run.spec["budget"]["max_steps"])

    async def _open_journal(self, context: RunContext, run_ids: list[str]) -> RunJournal:
        shorten = functools.partial(sample, limit=JOURNALED_BYTES)
        toolbox = self._tools.for_user(context.run.user)
        return await RunJournal.load(toolbox.gate.journal, run_ids, shorten, context.fence)

    async def _open_task(
        self, context: RunContext, tasks: list[TaskRecord], notebook: TaskNotebook, setup: TaskSetup
    ) -> TaskLoop:
        """Builds the task's loop, with the conversation and outputs of those it continues."""
        run = context.run
        toolbox = self._tools.for_user(run.user)
        journal = await self._open_journal(context, [each.run_id for each in tasks])
        conversation = Conversation(setup, tasks[0])
        for earlier, following in pairwise(tasks):
            for turn in earlier.turns:
                conversation.add(turn)
            for step in earlier.steps:
                journal.end_step(step.id, ok=step.success, run_id=earlier.run_id)
            conversation.add_follow_up(earlier.ending, following)
        outputs = await self._db.read(results.read_outputs, tasks)
        budget = Budget(**run.spec["budget"])
        actions = Actions(context, self._sandbox, toolbox, journal, conversation, budget, outputs)
        actions.replay_wait = self._settings.replay_wait if self._tools.may_ask else None
        return TaskLoop(self._db, setup, actions, notebook, self._settings.planner_calls_per_reply)

    async def _set_up(self, run: Run, tasks: list[TaskRecord]) -> TaskSetup:
        settings, budget = self._settings, Budget(**run.spec["budget"])
        try:
            models = await self._choose_models(tasks[0].task)
        except RunwrightError as error:
            raise ModelFailed(str(error)) from None
        model = await self._models.catalogue.get(models[0])
        price = model.highest_price or Price(prompt=0, completion=0)
        asked = size_of([[each.task, each.context] for each in tasks])
        tokens = await self._models.catalogue.context_tokens(model.id)
        history = history_limit(tokens, asked, price, run.max_usd)
        history = min(history, settings.planner_history_limit or history)
        result_limit = min(history * 2 // 3, settings.planner_result_limit or history // 3)
        modules = await self._tools.for_user(run.user).module_names()
        packages = [*settings.plan_packages, *await self._own_packages(run.user)]
        turns = [turn for each in tasks for turn in each.turns]
        wrote_code = any(t.protocol == "code" and t.steps[0].model == model.id for t in turns)
        protocol = settings.planner_protocol
        if protocol == "auto":
            protocol = "tools" if model.supports_tools and not wrote_code else "code"
        rights = current_rights(self._runs.router.rights)
        world = describe_world(settings, rights, run.user, modules, packages)
        if "saves" not in run.spec:
            world += "\n" + describe_limits(budget, result_limit)
        return TaskSetup(
            models=models,
            protocol=protocol,
            may_change_protocol=settings.planner_protocol == "auto",
            can_ask=run.spec.get("can_ask", False),
            price=price,
            history_limit=history,
            result_limit=result_limit,
            modules=modules,
            world=world,
        )

    async def _own_packages(self, user: str) -> list[str]:
        """Lists the packages of the operator's `--python`, by asking that interpreter."""
        with contextlib.suppress(RunwrightError):  # The sandbox reports it if code is run.
            if self._settings.python:
                listed = await self._sandbox.run_plan(LIST_PACKAGES, broker=Broker(user))
                return list(listed.result or [])
        return []

    async def _choose_models(self, task: str) -> list[str]:
        self._models.provider.require()
        if named := self._settings.planner_model:
            return [(await self._models.catalogue.get(model)).id for model in named]
        try:
            picks = await self._models.pick(Needs(task, tools=True), spares=1)
        except Unavailable:
            if self._settings.planner_protocol == "tools":
                raise
            picks = await self._models.pick(Needs(task), spares=1)
        return [pick.model for pick in picks]

    async def _new_run(
        self, user: str, task: str, budget: Budget | None, context: Any, options: TaskOptions
    ) -> NewRun:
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
            "can_ask": bool(options.get("can_ask")),
        }
        if (earlier := options.get("continue_run_id")) is not None:
            spec["continues"] = await self._db.read(results.read_chain, user, str(earlier).strip())
        return NewRun(KIND, task, spec, max_usd=usd)
