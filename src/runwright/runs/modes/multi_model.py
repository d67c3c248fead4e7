"""The kind of run that asks models in one of the five modes."""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from runwright.errors import InvalidInput, LimitExceeded
from runwright.json_values import JsonObject
from runwright.models.chat import utf8_size
from runwright.models.service import Models
from runwright.rights import Rights
from runwright.runs.answers import syntax_problem
from runwright.runs.context import RunContext
from runwright.runs.modes.cascade import cascade
from runwright.runs.modes.collective import NonePassed, collective
from runwright.runs.modes.files import read_files
from runwright.runs.modes.mode_context import ModeContext, NodeAnswer
from runwright.runs.modes.split import split_and_merge
from runwright.runs.records import Outcome, Run
from runwright.runs.request import RunRequest
from runwright.sandbox.access import operator_folders
from runwright.sandbox.service import Sandbox
from runwright.settings import Settings
from runwright.work import current_rights

MODES: dict[str, Callable[[ModeContext], Awaitable[NodeAnswer]]] = {
    "single": ModeContext.answer_alone,
    "collective": collective,
    "cascade": cascade,
    "plan": functools.partial(split_and_merge, in_sequence=True),
    "swarm": functools.partial(split_and_merge, in_sequence=False),
}
FILE_TEXTS = "file_texts"


class MultiModel:
    def __init__(self, settings: Settings, models: Models, sandbox: Sandbox) -> None:
        self._settings = settings
        self._models = models
        self._sandbox = sandbox

    async def prepare(self, request: RunRequest) -> JsonObject:
        """Checks a request and builds its `spec`. That has its files, for any process to use."""
        if request.check is not None:
            self._validate_check(request.check)
        await self._check_models_and_jail(request)
        spec = request.model_dump(mode="json", exclude={"task", "files"}, exclude_defaults=True)
        if effort := request.reasoning_effort or self._settings.reasoning_effort:
            spec["reasoning_effort"] = effort
        if request.files:
            spec[FILE_TEXTS] = await asyncio.to_thread(self._read_files, request)
        return spec

    async def check_means(self, run: Run) -> None:
        await self._check_models_and_jail(_request_of(run))

    async def execute(self, context: RunContext) -> Outcome:
        request = _request_of(context.run)
        files = context.run.spec.get(FILE_TEXTS, {})
        mode = ModeContext(context, request, files, self._settings, self._models, self._sandbox)
        await mode.take_role()
        try:
            answer = await MODES[request.mode](mode)
        except NonePassed as error:
            data: JsonObject = {"notes": mode.notes, "check_passed": False}
            return Outcome("failed", error=str(error), error_code="check_failed", data=data)
        assert answer.reply is not None
        data = {"notes": mode.notes, "model": answer.reply.model, "cut_off": answer.reply.cut_off}
        summary = [f"{request.mode.capitalize()} run, answered by {answer.reply.model}."]
        if verdict := answer.check or await mode.check(answer):
            data["check_passed"] = verdict.passed
            summary.append(f"The answer {'passed' if verdict.passed else 'failed'} the check.")
        return Outcome(output=answer.text, summary=" ".join([*summary, *mode.notes]), data=data)

    async def _check_models_and_jail(self, request: RunRequest) -> None:
        self._models.provider.require()
        for model in request.named_models:
            await self._models.catalogue.get(model)
        if request.check is not None:
            await self._sandbox.jail()

    def _read_files(self, request: RunRequest) -> dict[str, str]:
        """Reads the request's files. Code that spawns a run can give it only its own mounts."""
        settings = self._settings
        mounts = list(operator_folders(settings, current_rights(Rights.of(settings))))
        task_bytes = utf8_size(request.task)
        return read_files(request.files, mounts, settings.home, settings.task_limit, task_bytes)

    def _validate_check(self, check: str) -> None:
        if not check.strip():
            raise InvalidInput("The check is empty. Write Python that raises on a bad `answer`.")
        if utf8_size(check) > (limit := self._settings.source_limit):
            raise LimitExceeded(
                f"The check is larger than {limit.human_readable()} (RUNWRIGHT_SOURCE_LIMIT)."
            )
        if problem := syntax_problem(check):
            raise InvalidInput(f"The check is not valid Python: {problem}.")


def _request_of(run: Run) -> RunRequest:
    options = {name: value for name, value in run.spec.items() if name != FILE_TEXTS}
    return RunRequest.model_validate(options | {"task": run.task})
