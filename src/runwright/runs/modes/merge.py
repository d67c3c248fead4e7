"""Makes one answer of several."""

from collections.abc import Mapping, Sequence

from runwright.models.picker import Pick
from runwright.runs.modes import prompts
from runwright.runs.modes.mode_context import ModeContext, NodeAnswer, Question
from runwright.runs.records import NodeSpec

NODE_ID = "merge"


async def merge_picks(mode: ModeContext, otherwise: Sequence[Pick]) -> Sequence[Pick]:
    model = mode.request.merge.model
    return [await mode.named(model)] if model else otherwise


def merge_node(inputs: Sequence[str], picks: Sequence[Pick]) -> NodeSpec:
    return NodeSpec(
        id=NODE_ID, kind="merge", title="Merge", depends_on=list(inputs), model=picks[0].model
    )


async def merge(
    mode: ModeContext,
    answers: Sequence[NodeAnswer],
    picks: Sequence[Pick],
    parts: Mapping[str, str],
) -> NodeAnswer:
    """`parts` has the subtask of each answer, and is empty for rival answers."""
    if len(answers) == 1:
        await mode.context.skip(NODE_ID, "one input needs no merge")
        return answers[0]
    instruction = prompts.merge(mode.task, mode.request.merge.style, parts)
    inputs = {answer.node_id: answer.text for answer in answers}
    merged = await mode.ask(Question(NODE_ID, picks, instruction, inputs, checked=True))
    return merged.or_raise()
