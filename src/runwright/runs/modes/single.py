"""One model, one node."""

from collections.abc import Sequence

from runwright.runs.modes.mode_context import ModeContext, NodeAnswer, Question
from runwright.runs.records import NodeSpec

NODE_ID = "answer"


async def single(mode: ModeContext, after: Sequence[str] = ()) -> NodeAnswer:
    picks = await mode.pick()
    await mode.plan(
        [NodeSpec(id=NODE_ID, title="Answer", depends_on=list(after), model=picks[0].model)]
    )
    return (await mode.ask(Question(NODE_ID, picks, mode.task, checked=True))).or_raise()
