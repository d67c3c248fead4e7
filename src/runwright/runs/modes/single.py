"""One model, one node."""

from collections.abc import Sequence

from runwright.runs.crew import Answer, Crew, Question
from runwright.runs.records import NodeSpec

NODE_ID = "answer"


async def single(crew: Crew, after: Sequence[str] = ()) -> Answer:
    picks = await crew.pick()
    await crew.plan(
        [NodeSpec(id=NODE_ID, title="Answer", depends_on=list(after), model=picks[0].model)]
    )
    return (await crew.ask(Question(NODE_ID, picks, crew.task, checked=True))).or_raise()
