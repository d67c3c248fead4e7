"""Makes one answer of several."""

from collections.abc import Sequence

from runwright.models.picker import Pick
from runwright.runs import prompts
from runwright.runs.crew import Answer, Crew, Question
from runwright.runs.records import NodeSpec

NODE_ID = "merge"


async def merge_picks(crew: Crew, otherwise: Sequence[Pick]) -> Sequence[Pick]:
    model = crew.request.merge.model
    return [await crew.named(model)] if model else otherwise


def merge_node(inputs: Sequence[str], picks: Sequence[Pick]) -> NodeSpec:
    return NodeSpec(
        id=NODE_ID, kind="merge", title="Merge", depends_on=list(inputs), model=picks[0].model
    )


async def merge(
    crew: Crew, answers: Sequence[Answer], picks: Sequence[Pick], *, parts: bool
) -> Answer:
    """`parts` tells results of subtasks from rival answers."""
    if len(answers) == 1:
        await crew.skip(NODE_ID, "one input needs no merge")
        return answers[0]
    instruction = prompts.merge(crew.task, crew.request.merge.style, parts=parts)
    inputs = {answer.node_id: answer.text for answer in answers}
    merged = await crew.ask(Question(NODE_ID, picks, instruction, inputs, checked=True))
    return merged.or_raise()
