"""`plan` and `swarm`: a model splits the task, the parts are done, and their results merged."""

import asyncio
import contextlib
from collections.abc import Sequence

from runwright.errors import InvalidInput, Unavailable
from runwright.models.picker import Pick
from runwright.runs import prompts
from runwright.runs.crew import Answer, Crew, Question
from runwright.runs.graph import Subtask, parse_graph, validate_graph
from runwright.runs.merge import merge, merge_node, merge_picks
from runwright.runs.modes.single import single
from runwright.runs.records import NodeSpec

SPLIT_IDS = ("split", "split-again")
TITLE_LENGTH = 300


async def plan(crew: Crew) -> Answer:
    return await _split_and_merge(crew, in_sequence=True)


async def swarm(crew: Crew) -> Answer:
    return await _split_and_merge(crew, in_sequence=False)


async def _split_and_merge(crew: Crew, *, in_sequence: bool) -> Answer:
    picks = await crew.pick()
    limit = crew.settings.max_nodes - len(SPLIT_IDS) - 1
    after: list[str] = []
    subtasks = await _split_remotely(crew, limit, in_sequence)
    if not subtasks:
        subtasks, after = await _split(crew, picks, limit, in_sequence)
    if not subtasks:
        return await single(crew, after)

    own_picks = {
        each.id: await _picks_for(crew, each, at, picks) for at, each in enumerate(subtasks)
    }
    mergers = await merge_picks(crew, picks)
    specs = [
        NodeSpec(
            id=each.id,
            title=each.task[:TITLE_LENGTH],
            depends_on=each.depends_on or after,
            model=own_picks[each.id][0].model,
        )
        for each in subtasks
    ]
    needed = {id for each in subtasks for id in each.depends_on}
    await crew.plan([*specs, merge_node([id for id in own_picks if id not in needed], mergers)])

    started: dict[str, asyncio.Task[Answer | None]] = {}
    async with asyncio.TaskGroup() as group:
        for each in subtasks:
            # A step of a plan sees all that came before it.
            inputs = [started[id] for id in (started if in_sequence else each.depends_on)]
            started[each.id] = group.create_task(_do(crew, each, own_picks[each.id], inputs))
    answers = [answer.or_raise() for task in started.values() if (answer := task.result())]
    return await merge(crew, answers, mergers, parts=True)


async def _do(
    crew: Crew, subtask: Subtask, picks: Sequence[Pick], inputs: list[asyncio.Task[Answer | None]]
) -> Answer | None:
    """Starts as soon as its own inputs are ready. None if one of them failed."""
    texts = {}
    for task in inputs:
        answer = await task
        if answer is None or answer.reply is None:
            await crew.skip(subtask.id, "one of its inputs failed")
            return None
        texts[answer.node_id] = answer.text
    instruction = prompts.subtask(crew.task, subtask.task)
    return await crew.ask(Question(subtask.id, picks, instruction, texts))


async def _split(
    crew: Crew, picks: Sequence[Pick], limit: int, in_sequence: bool
) -> tuple[list[Subtask], list[str]]:
    """The subtasks, or none if the graph stays invalid, and the node that they follow."""
    instruction = prompts.split(crew.request.task, limit, in_sequence=in_sequence)
    after: list[str] = []
    inputs: dict[str, str] = {}
    for id in SPLIT_IDS:
        await crew.plan(
            [
                NodeSpec(
                    id=id,
                    kind="split",
                    title="Split the task",
                    depends_on=after,
                    model=picks[0].model,
                )
            ]
        )
        answer = (
            await crew.ask(Question(id, picks, instruction, inputs, in_role=False))
        ).or_raise()
        after = [id]
        try:
            return parse_graph(answer.text, limit, in_sequence=in_sequence), after
        except InvalidInput as error:
            problem = str(error)
        inputs = {"your earlier reply": answer.text, "what was wrong with it": problem}
    await crew.note(f"The model's graph stayed invalid ({problem}), so the task ran as one node.")
    return [], after


async def _split_remotely(crew: Crew, limit: int, in_sequence: bool) -> list[Subtask]:
    smart_spawn = crew.models.smart_spawn
    if smart_spawn is None:
        return []

    async def ask() -> list[Subtask]:
        parallel = None if in_sequence else crew.settings.max_parallel_nodes_per_run
        try:
            parts = await smart_spawn.split(crew.needs, parallel)
            subtasks = [Subtask.model_validate(part.model_dump()) for part in parts]
            return validate_graph(subtasks, limit, in_sequence=in_sequence)
        except (Unavailable, ValueError) as error:
            cause = str(error).partition("\n")[0]
            await crew.context.event("smart_spawn_fallback", f"Splitting locally: {cause}")
            return []

    return await crew.context.step("smart spawn's split", ask, list[Subtask])


async def _picks_for(crew: Crew, subtask: Subtask, at: int, picks: list[Pick]) -> list[Pick]:
    if crew.request.models:  # Subtasks take the named models in turn.
        return [*picks[at % len(picks) :], *picks[: at % len(picks)]]
    if subtask.model:
        with contextlib.suppress(InvalidInput):
            chosen = await crew.named(subtask.model, "Smart Spawn's choice for this subtask")
            return [chosen, *(pick for pick in picks if pick.model != chosen.model)]
    return picks
