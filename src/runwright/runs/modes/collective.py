"""The mode `collective`: models of different makers answer the same task, and one merges them."""

import asyncio

from runwright.errors import RunwrightError
from runwright.models.chat import ModelFailed
from runwright.models.faults import each_cause_once
from runwright.runs.modes.mode_context import ModeContext, NodeAnswer, NodeRequest
from runwright.runs.records import NodeSpec


class NonePassed(RunwrightError):
    """Every answer failed the check."""


async def collective(mode: ModeContext) -> NodeAnswer:
    count = mode.request.members
    picks = await mode.pick(count, spares=count)
    if len(picks) < count:
        await mode.note(f"Its {count} members share models, since there were only {len(picks)}.")
    # Each member has a spare of its own, so that two never fall back on the same model.
    members = {f"member-{at + 1}": picks[at % len(picks) :: count] for at in range(count)}
    specs = [NodeSpec(id=id, title="Answer", model=own[0].model) for id, own in members.items()]
    mergers = await mode.plan_merge(specs, picks[:count])

    async with asyncio.TaskGroup() as group:
        asked = [
            group.create_task(mode.ask(NodeRequest(id, own, mode.task, checked=True)))
            for id, own in members.items()
        ]
    answers = [task.result() for task in asked]

    if usable := await _usable(mode, answers):
        # A model that has just failed is the last to be asked for the merge.
        answered = {answer.reply.model for answer in answers if answer.reply}
        mergers = sorted(mergers, key=lambda pick: pick.model not in answered)
        return await mode.merge(usable, mergers, parts={})
    for answer in answers:
        if answer.over_budget:
            answer.or_raise()
    if any(answer.reply for answer in answers):
        raise NonePassed("No member's answer passed the check. They are kept as artifacts.")
    errors = (str(answer.error).partition(": ") for answer in answers)
    causes = each_cause_once((models, cause) for models, _, cause in errors)
    raise ModelFailed(f"Every member failed. {causes}")


async def _usable(mode: ModeContext, answers: list[NodeAnswer]) -> list[NodeAnswer]:
    """Returns the answers that may be merged, and notes why each other one is left out."""
    usable = []
    for answer in answers:
        id = answer.node_id
        if answer.reply is None:
            await mode.note(f"{id} failed and is left out. {answer.error}", id)
        elif answer.check and not answer.check.passed:
            await mode.note(f"{id} ({answer.reply.model}) failed the check and is left out.", id)
        else:
            usable.append(answer)
    return usable
