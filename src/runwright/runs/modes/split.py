"""The modes `plan` and `swarm`: a model splits the task, and the parts' results are merged."""

import asyncio
import contextlib
from collections.abc import Sequence

from runwright.errors import InvalidInput, Unavailable
from runwright.models.picker import Pick
from runwright.runs.modes import prompts
from runwright.runs.modes.graph import Subtask, parse_graph, validate_graph
from runwright.runs.modes.mode_context import ModeContext, NodeAnswer, NodeRequest
from runwright.runs.records import NodeSpec

SPLIT_IDS = ("split", "split-again")
TITLE_LENGTH = 300


async def split_and_merge(mode: ModeContext, *, in_sequence: bool) -> NodeAnswer:
    """Does the parts one after another for `plan`, and as a graph for `swarm`."""
    picks = await mode.pick()
    limit = mode.settings.max_nodes - len(SPLIT_IDS) - 1
    after: list[str] = []
    subtasks = await _split_remotely(mode, limit, in_sequence)
    if not subtasks:
        subtasks, after = await _split(mode, picks, limit, in_sequence)
    if not subtasks:
        return await mode.answer_alone(after)

    own_picks = {
        each.id: await _picks_for(mode, each, at, picks) for at, each in enumerate(subtasks)
    }
    specs = [
        NodeSpec(
            id=each.id,
            title=each.task[:TITLE_LENGTH],
            depends_on=each.depends_on or after,
            model=own_picks[each.id][0].model,
        )
        for each in subtasks
    ]
    mergers = await mode.plan_merge(specs, picks)

    started: dict[str, asyncio.Task[NodeAnswer | None]] = {}
    async with asyncio.TaskGroup() as group:
        for each in subtasks:
            # A step of a plan sees all that came before it.
            inputs = [started[id] for id in (started if in_sequence else each.depends_on)]
            started[each.id] = group.create_task(
                _do_subtask(mode, each, own_picks[each.id], inputs)
            )
    answers = [answer.or_raise() for task in started.values() if (answer := task.result())]
    return await mode.merge(answers, mergers, {each.id: each.task for each in subtasks})


async def _do_subtask(
    mode: ModeContext,
    subtask: Subtask,
    picks: Sequence[Pick],
    inputs: list[asyncio.Task[NodeAnswer | None]],
) -> NodeAnswer | None:
    """Does a subtask as soon as its inputs are ready. Returns None if one of them failed."""
    texts = {}
    for task in inputs:
        answer = await task
        if answer is None or answer.reply is None:
            await mode.context.skip(subtask.id, "one of its inputs failed")
            return None
        texts[answer.node_id] = answer.text
    instruction = prompts.subtask(mode.task, subtask.task)
    return await mode.ask(NodeRequest(subtask.id, picks, instruction, texts))


async def _split(
    mode: ModeContext, picks: Sequence[Pick], limit: int, in_sequence: bool
) -> tuple[list[Subtask], list[str]]:
    """Has a model split the task, with one more try after an invalid graph.

    Returns the subtasks, or none if the graph stays invalid, and the id of the node before them.
    """
    instruction = prompts.split(mode.request.task, limit, in_sequence=in_sequence)
    after: list[str] = []
    inputs: dict[str, str] = {}
    for id in SPLIT_IDS:
        title, model = "Split the task", picks[0].model
        await mode.plan([NodeSpec(id=id, kind="split", title=title, depends_on=after, model=model)])
        answer = await mode.ask(NodeRequest(id, picks, instruction, inputs, in_role=False))
        answer.or_raise()
        after = [id]
        try:
            return parse_graph(answer.text, limit, in_sequence=in_sequence), after
        except InvalidInput as error:
            problem = str(error)
        inputs = {"your earlier reply": answer.text, "what was wrong with it": problem}
    await mode.note(f"The model's graph stayed invalid ({problem}), so the task ran as one node.")
    return [], after


async def _split_remotely(mode: ModeContext, limit: int, in_sequence: bool) -> list[Subtask]:
    """Has Smart Spawn split the task. Returns no subtasks if it is not set up, or fails."""
    smart_spawn = mode.models.smart_spawn
    if smart_spawn is None:
        return []

    async def ask() -> list[Subtask]:
        parallel = None if in_sequence else mode.settings.max_parallel_nodes_per_run
        try:
            parts = await smart_spawn.split(mode.needs, parallel)
            subtasks = [Subtask.model_validate(part.model_dump()) for part in parts]
            return validate_graph(subtasks, limit, in_sequence=in_sequence)
        except (Unavailable, ValueError) as error:
            cause = str(error).partition("\n")[0]
            await mode.context.event("smart_spawn_fallback", f"Splitting locally: {cause}")
            return []

    return await mode.context.step("smart spawn's split", ask, list[Subtask])


async def _picks_for(mode: ModeContext, subtask: Subtask, at: int, picks: list[Pick]) -> list[Pick]:
    if mode.request.models:  # Subtasks take the named models in turn.
        return [*picks[at % len(picks) :], *picks[: at % len(picks)]]
    if subtask.model:
        with contextlib.suppress(InvalidInput):
            chosen = await mode.named(subtask.model, "Smart Spawn's choice for this subtask")
            return [chosen, *(pick for pick in picks if pick.model != chosen.model)]
    return picks
