import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runwright import InvalidInput
from runwright.runs.modes.graph import parse_graph

LIMIT = 6
CLEAN = json.dumps(
    {"subtasks": [{"id": 2, "task": "b", "depends_on": [1, 1]}, {"id": 1, "task": "a"}]}, indent=1
)

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
ids = st.sampled_from(["a", "b", "c", 1, 2, "merged", "../x"])
subtasks = st.fixed_dictionaries(
    {"task": st.just("do it") | values},
    optional={
        "id": ids | values,
        "depends_on": st.lists(ids, max_size=2) | values,
        "model": values,
    },
)
graphs = st.lists(subtasks | values, max_size=LIMIT + 1).map(
    lambda items: json.dumps({"subtasks": items})
)


@st.composite
def damaged(draw):
    text = draw(graphs | st.just(CLEAN))
    at = draw(st.integers(0, len(text)))
    return text[:at] + draw(st.text(max_size=3)) + text[at + draw(st.integers(0, 3)) :]


@settings(max_examples=int(os.environ.get("TEST_FUZZ_EXAMPLES", 200)))
@given(graphs | damaged() | st.text(), st.booleans())
def test_any_text_gives_a_sound_graph_or_a_reason(text, in_sequence):
    try:
        graph = parse_graph(text, LIMIT, in_sequence=in_sequence)
    except InvalidInput as error:
        assert str(error).encode()
        return
    assert 1 <= len(graph) <= LIMIT
    seen = set()
    for subtask in graph:
        assert subtask.task.encode() and subtask.model is None
        assert subtask.id.startswith(("task-", "step-")) and subtask.id not in seen
        assert seen.issuperset(subtask.depends_on)
        seen.add(subtask.id)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        f"Here is [my] plan:\n```json\n{CLEAN}\n```\nEnjoy {{it}}",
        CLEAN.replace("subtasks", "Tasks").replace("depends_on", "dependsOn"),
        json.dumps(json.loads(CLEAN)["subtasks"]),
    ],
)
def test_a_graph_is_read_as_models_write_it(text):
    graph = parse_graph(text, LIMIT, in_sequence=False)
    assert [(each.id, each.task, each.depends_on) for each in graph] == [
        ("task-1", "a", []),
        ("task-2", "b", ["task-1"]),
    ]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('[{"id": "a", "task": "t", "depends_on": ["a"]}]', "cycle"),
        ('[{"id": "a", "task": "t"}, {"id": "a", "task": "u"}]', "same id"),
        (json.dumps(["t"] * 7), "7 subtasks"),
        ("[]", "0 subtasks"),
        ("[" * 100_000, "no valid JSON"),
        ('"steps": [' * 50_000, "no valid JSON"),
        (" " * 2_000_000, "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_graph_is_refused_with_its_reason(text, reason):
    with pytest.raises(InvalidInput, match=reason):
        parse_graph(text, LIMIT, in_sequence=False)
