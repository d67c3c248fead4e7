"""What the modes share: picking models, asking them as nodes of the run, and merging answers."""

import asyncio
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel

from runwright.clock import now
from runwright.errors import Unavailable
from runwright.models.accounts import NO_BUDGET_BINDS
from runwright.models.chat import (
    BYTES_PER_TOKEN,
    BudgetExceeded,
    Message,
    ModelFailed,
    ModelReply,
    Prompt,
    utf8_size,
)
from runwright.models.picker import Needs, Pick
from runwright.models.service import Models
from runwright.runs.answers import check_variables, wants_code
from runwright.runs.context import RunContext
from runwright.runs.modes import prompts
from runwright.runs.records import NodeEnd, NodeSpec
from runwright.runs.request import RunRequest
from runwright.sandbox.broker import Broker
from runwright.sandbox.output import clip
from runwright.sandbox.service import Sandbox
from runwright.settings.runs import RunSettings

SPARES = 2
ANSWER_NODE = "answer"
MERGE_NODE = "merge"
MAX_CHECK_ERROR_LENGTH = 2000


class Verdict(BaseModel):
    passed: bool
    error: str | None = None


class NodeAnswer(BaseModel):
    """The result of a node: a model's reply, or an error."""

    node_id: str
    reply: ModelReply | None = None
    error: str | None = None
    over_budget: bool = False
    check: Verdict | None = None

    @property
    def text(self) -> str:
        return self.reply.text if self.reply else ""

    def or_raise(self) -> "NodeAnswer":
        """Returns this answer if it has a reply, and otherwise raises its error."""
        if self.over_budget:
            raise BudgetExceeded(self.error)
        if self.reply is None:
            raise ModelFailed(f"{self.node_id} failed. {self.error}")
        return self


@dataclass(frozen=True)
class NodeRequest:
    """What one node asks of a model."""

    node_id: str
    picks: Sequence[Pick]
    """The model to ask, then those to fall back on."""
    instruction: str
    inputs: Mapping[str, str] = field(default_factory=dict)
    """Other nodes' texts. They are cut if the model's context is too small."""
    checked: bool = False
    """Whether the request's check is run on the answer."""
    in_role: bool = True
    """Whether the model is given the request's role."""


class ModeContext:
    """One attempt at a multi-model run, as its mode sees it."""

    def __init__(
        self,
        context: RunContext,
        request: RunRequest,
        files: Mapping[str, str],
        settings: RunSettings,
        models: Models,
        sandbox: Sandbox,
    ) -> None:
        self.context = context
        self.request = request
        self.settings = settings
        self.models = models
        self._files = {f"file {name}": text for name, text in files.items()}
        file_bytes = sum(map(utf8_size, files.values()))
        self.needs = Needs(request.task, request.budget, request.context, other_bytes=file_bytes)
        self.task = request.task
        self.notes: list[str] = []
        self._role = prompts.role_instructions(request.role) if request.role else ""
        self._sandbox = sandbox
        self._slots = asyncio.Semaphore(settings.max_parallel_nodes_per_run)
        self._plan: list[NodeSpec] = []
        self._pick_numbers = itertools.count(1)

    async def take_role(self) -> None:
        """Has Smart Spawn word the role, if it is set up. Our wording is the fallback."""
        if self.models.smart_spawn and self.request.role:
            role = self.request.role.model_dump(exclude_defaults=True)
            try:
                compose = functools.partial(self.models.smart_spawn.compose_role, self.task, role)
                self.task = await self.context.step("role", compose, str)
                self._role = ""
            except Unavailable as error:
                await self.context.event(
                    "smart_spawn_fallback", f"Using our own role text. {error}"
                )

    async def pick(
        self, count: int = 1, spares: int = SPARES, needs: Needs | None = None
    ) -> list[Pick]:
        """Returns the models that the request names, or else picks models from the catalogue.

        Picks are stored, so that a resumed run keeps its models though the catalogue has changed.
        """
        if self.request.models:
            return [await self.named(model) for model in self.request.models]
        pick = functools.partial(
            self.models.pick,
            needs or self.needs,
            count,
            spares=spares,
            notify=self.context.notifier(),
        )
        return await self.context.step(f"pick {next(self._pick_numbers)}", pick, list[Pick])

    async def named(self, model: str, reason: str = "named in the request") -> Pick:
        return Pick(model=(await self.models.catalogue.get(model)).id, reason=reason)

    async def plan(self, specs: Sequence[NodeSpec]) -> None:
        """Adds nodes to the run, and stores the whole graph as the artifact `plan`."""
        self._plan += specs
        graph = {"mode": self.request.mode, "nodes": [spec.model_dump() for spec in self._plan]}
        await self.context.add_nodes(specs, plan=json.dumps(graph, indent=2))

    async def note(self, message: str, node_id: str | None = None) -> None:
        """Records a remark for the run's summary and its events."""
        self.notes.append(message)
        await self.context.event("note", message, node_id)

    async def ask(self, asked: NodeRequest) -> NodeAnswer:
        """Asks a model as one node, and notes a fallback or a cut-off answer."""
        node_id = asked.node_id
        prompt = await self._prompt(asked)
        async with self._slots:
            work = functools.partial(self._answer, asked, prompt)
            answer = await self.context.node(node_id, work, NodeAnswer)
        if (reply := answer.reply) and reply.model != (first := asked.picks[0].model):
            note = f"{node_id}: {reply.model} answered in place of {first}. {reply.dropped}"
            await self.note(note.rstrip(), node_id)
        if reply and reply.unpriced and NO_BUDGET_BINDS not in self.notes:
            await self.note(NO_BUDGET_BINDS)
        if reply and reply.cut_off:
            await self.note(f"{node_id}: the answer was cut off at its token limit.", node_id)
        return answer

    async def answer_alone(self, after: Sequence[str] = ()) -> NodeAnswer:
        """Has one model answer the whole task, in one node. This is the mode `single`."""
        picks = await self.pick()
        model = picks[0].model
        await self.plan([NodeSpec(id=ANSWER_NODE, title="Answer", depends_on=after, model=model)])
        answer = await self.ask(NodeRequest(ANSWER_NODE, picks, self.task, checked=True))
        return answer.or_raise()

    async def plan_merge(self, specs: Sequence[NodeSpec], picks: Sequence[Pick]) -> Sequence[Pick]:
        """Adds `specs` and a node that merges their results. Returns the models for the merge.

        Those are `picks`, unless the request names a model for it.
        """
        if model := self.request.merge.model:
            picks = [await self.named(model)]
        needed = {node_id for spec in specs for node_id in spec.depends_on}
        last = [spec.id for spec in specs if spec.id not in needed]
        merge = NodeSpec(
            id=MERGE_NODE, kind="merge", title="Merge", depends_on=last, model=picks[0].model
        )
        await self.plan([*specs, merge])
        return picks

    async def merge(
        self, answers: Sequence[NodeAnswer], picks: Sequence[Pick], parts: Mapping[str, str]
    ) -> NodeAnswer:
        """Makes one answer of several. `parts` has each one's subtask, if the task was split."""
        if len(answers) == 1:
            await self.context.skip(MERGE_NODE, "one input needs no merge")
            return answers[0]
        instruction = prompts.merge(self.task, self.request.merge.style, parts)
        inputs = {answer.node_id: answer.text for answer in answers}
        merged = await self.ask(NodeRequest(MERGE_NODE, picks, instruction, inputs, checked=True))
        return merged.or_raise()

    async def check(self, answer: NodeAnswer) -> Verdict | None:
        """Runs the request's check, if any. It gets no tools, since it may run the answer."""
        if (source := self.request.check) is None:
            return None

        async def run() -> Verdict:
            spawn = functools.partial(self.context.spawn, node_id=answer.node_id)
            variables = check_variables(answer.text, as_code=wants_code(source))
            broker = Broker(self.context.run.user, spawn=spawn)
            result = await self._sandbox.run_program(source, broker=broker, variables=variables)
            error = result.error and clip(result.error, MAX_CHECK_ERROR_LENGTH)
            return Verdict(passed=result.success, error=error)

        return await self.context.step(f"check {answer.node_id}", run, Verdict)

    async def _prompt(self, asked: NodeRequest) -> Prompt:
        """Builds a node's prompt, with its inputs cut to fit the model's context."""
        role = self._role if asked.in_role else ""
        text = asked.instruction
        if inputs := {**self._files, **asked.inputs}:
            model = asked.picks[0].model
            tokens = await self.models.catalogue.context_tokens(model)
            for_reply = min(self.request.max_tokens or self.settings.max_output_tokens, tokens // 3)
            room = (tokens - for_reply) * BYTES_PER_TOKEN - utf8_size(role)
            text, cut = prompts.with_inputs(text, inputs, room)
            if cut:
                await self.note(
                    f"{asked.node_id}: {', '.join(cut)} had to be cut to fit the context "
                    f"of {model}.",
                    asked.node_id,
                )
        messages: list[Message] = [{"role": "system", "content": role}] if role else []
        messages.append({"role": "user", "content": text})
        limit, effort = self.request.max_tokens, self.request.reasoning_effort
        return Prompt(messages, max_tokens=limit, reasoning_effort=effort)

    async def _answer(self, asked: NodeRequest, prompt: Prompt) -> NodeEnd[NodeAnswer]:
        call = functools.partial(self._call, asked, prompt)
        checked = asked.checked and self.request.check is not None
        # Store the reply before checking it, so that a crash in the check doesn't lose it. An
        # unchecked node may have a stored reply too: 0.1.0 stored every reply in this way.
        if checked or self.context.has_step(asked.node_id):
            answer = await self.context.step(asked.node_id, call, NodeAnswer)
        else:
            answer = await call()
        if answer.reply and checked:
            answer.check = await self.check(answer)
        return self._ending(asked, answer)

    async def _call(self, asked: NodeRequest, prompt: Prompt) -> NodeAnswer:
        """Calls the model. A failure is returned, so that a resumed run doesn't repeat it."""
        node_id, models = asked.node_id, [pick.model for pick in asked.picks]
        show = functools.partial(self.context.show_partial, node_id)
        show_model = functools.partial(self.context.show_model, node_id)
        try:
            reply = await self.context.complete(
                node_id, models, prompt, on_text=show, on_fallback=show_model
            )
        except (BudgetExceeded, ModelFailed) as error:
            over_budget = isinstance(error, BudgetExceeded)
            return NodeAnswer(node_id=node_id, error=str(error), over_budget=over_budget)
        reply.opaque = {}  # No conversation follows, so its reasoning needn't be stored.
        return NodeAnswer(node_id=node_id, reply=reply)

    def _ending(self, asked: NodeRequest, answer: NodeAnswer) -> NodeEnd[NodeAnswer]:
        reply = answer.reply
        if reply is None:
            first = asked.picks[0]
            return NodeEnd(answer, "failed", first.model, answer.error, {"reason": first.reason})
        detail = {
            "reason": next((p.reason for p in asked.picks if p.model == reply.model), None),
            "cut_off": reply.cut_off,
            **({"check": answer.check.model_dump()} if answer.check else {}),
        }
        tokens = {"prompt": reply.prompt_tokens, "completion": reply.completion_tokens}
        raw = {
            "runId": self.context.run.id,
            "nodeId": answer.node_id,
            "model": reply.model,
            "task": asked.instruction,
            "output": reply.text,
            "tokens": tokens | {"total": sum(tokens.values())},
            "costUsd": reply.cost_usd,
            "finishedAt": now().isoformat(),
            "cutOff": reply.cut_off,
        }
        return NodeEnd(
            answer, model=reply.model, detail=detail, artifact=json.dumps(raw, ensure_ascii=False)
        )
