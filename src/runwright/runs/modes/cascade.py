"""The mode `cascade`: a cheap model answers first, and a stronger one only if that is rejected."""

import dataclasses
import re
from collections.abc import Sequence

from runwright.errors import Unavailable
from runwright.models.picker import Pick
from runwright.runs.modes import prompts
from runwright.runs.modes.mode_context import ModeContext, NodeAnswer, NodeRequest
from runwright.runs.records import NodeSpec
from runwright.sandbox.output import cause_of

MAX_REASON_LENGTH = 300


async def cascade(mode: ModeContext) -> NodeAnswer:
    tiers = await _tiers(mode)
    await mode.plan(_nodes(mode, tiers))
    asked = NodeRequest("tier-1", tiers[0], mode.task, checked=True)
    for number, stronger in enumerate(tiers[1:], start=2):
        answer = await mode.ask(asked)
        objection = await _objection(mode, answer, tiers[0])
        if objection is None:
            return answer
        await mode.note(
            f"{answer.node_id} was not accepted, so {stronger[0].model} was asked: "
            + cause_of(objection, MAX_REASON_LENGTH)
        )
        asked = NodeRequest(f"tier-{number}", stronger, mode.task, checked=True)
        if answer.reply:
            inputs = {"earlier answer": answer.text, "why it was rejected": objection}
            asked = dataclasses.replace(
                asked, instruction=prompts.escalate(mode.task), inputs=inputs
            )
    return (await mode.ask(asked)).or_raise()


async def _tiers(mode: ModeContext) -> list[Sequence[Pick]]:
    """Returns the models of each tier, cheapest first. If there is only one, it gets two tries."""
    strong = await mode.pick()
    if mode.request.models:
        return [[pick] for pick in strong] if len(strong) > 1 else [strong, strong]
    best = await mode.models.catalogue.get(strong[0].model)
    try:
        cheap = await mode.pick(
            spares=1, needs=dataclasses.replace(mode.needs, cheaper_than=best, exclude=[best.id])
        )
    except Unavailable:
        return [strong, strong]
    return [cheap, [pick for pick in strong if pick.model != cheap[0].model] or strong]


def _nodes(mode: ModeContext, tiers: Sequence[Sequence[Pick]]) -> list[NodeSpec]:
    specs: list[NodeSpec] = []

    def add(id: str, kind: str, title: str, picks: Sequence[Pick]) -> None:
        before = [spec.id for spec in specs[-1:]]
        specs.append(
            NodeSpec(id=id, kind=kind, title=title, depends_on=before, model=picks[0].model)
        )

    for number, picks in enumerate(tiers, start=1):
        add(f"tier-{number}", "task", "Answer" if number == 1 else "Answer again", picks)
        if mode.request.check is None and number < len(tiers):
            add(f"judge-{number}", "judge", "Judge the answer", tiers[0])
    return specs


async def _objection(mode: ModeContext, answer: NodeAnswer, judges: Sequence[Pick]) -> str | None:
    """Returns why the check or a judge rejects the answer, or None if it is accepted."""
    if answer.check:
        return None if answer.check.passed else answer.check.error or "It failed the check."
    judge_id = answer.node_id.replace("tier", "judge")
    if answer.reply is None or answer.reply.cut_off:
        await mode.context.skip(judge_id, "there was no whole answer to judge")
        return answer.error or "It was cut off."
    inputs = {"answer": answer.text}
    verdict = await mode.ask(
        NodeRequest(judge_id, judges, prompts.judge(mode.request.task), inputs, in_role=False)
    )
    # An unclear verdict counts as a rejection, so the stronger model is asked.
    passed = re.match(r"\W*(?:verdict\W*)?pass", verdict.text, re.IGNORECASE)
    return None if passed else verdict.text or "The judge gave no verdict."
