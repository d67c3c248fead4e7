"""Reads the graph of subtasks that a model wrote. The model's text is untrusted."""

import itertools
import json
import re
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from runwright.errors import InvalidInput, describe_problems

MAX_GRAPH_LENGTH = 1_000_000
MAX_STARTS_TRIED = 20
# A list under one of the usual keys, or a bare one at the start of a line.
LIST_START = re.compile(r'(?:"(?:subtasks|tasks|steps)"\s*:\s*|^\ufeff?)(?=\[)', re.I | re.M)


class Subtask(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    id: str = Field("", max_length=200)
    task: str = Field(min_length=1, validation_alias=AliasChoices("task", "description"))
    depends_on: list[str] = Field([], validation_alias=AliasChoices("depends_on", "dependsOn"))
    model: str | None = None


def parse_graph(text: str, limit: int, *, in_sequence: bool) -> list[Subtask]:
    """Parses JSON that may have prose or a fence around it. `InvalidInput` says what to correct."""
    subtasks = []
    for number, item in enumerate(_find_list(text, limit), start=1):
        fields = item if isinstance(item, dict) else {"task": item}
        # Drop `model`: a model's reply must not decide which model is paid next.
        given = {
            name: value for name, value in fields.items() if name != "model" and value is not None
        }
        try:
            subtasks.append(Subtask.model_validate(given))
        except ValidationError as error:
            problems = describe_problems(error)
            raise InvalidInput(f"subtask {number} is malformed ({problems})") from None
    return validate_graph(subtasks, limit, in_sequence=in_sequence)


def validate_graph(subtasks: Sequence[Subtask], limit: int, *, in_sequence: bool) -> list[Subtask]:
    """Checks the graph, sorts each subtask after its inputs, and replaces the model's ids."""
    _check_size(len(subtasks), limit)
    if in_sequence:
        steps: list[Subtask] = []
        for number, each in enumerate(subtasks, start=1):
            previous = [steps[-1].id] if steps else []
            steps.append(each.model_copy(update={"id": f"step-{number}", "depends_on": previous}))
        return steps
    by_id = {each.id or str(number): each for number, each in enumerate(subtasks, start=1)}
    if len(by_id) < len(subtasks):
        raise InvalidInput("two subtasks have the same id")
    for each in subtasks:
        if unknown := [other for other in each.depends_on if other not in by_id]:
            raise InvalidInput(f"a subtask depends on the unknown id {unknown[0][:50]!r}")
    graph = TopologicalSorter({id: each.depends_on for id, each in by_id.items()})
    try:
        names = {id: f"task-{number}" for number, id in enumerate(graph.static_order(), start=1)}
    except CycleError as cycle:
        raise InvalidInput(f"it has a cycle: {' -> '.join(map(repr, cycle.args[1]))}") from None
    renamed = []
    for id, name in names.items():
        inputs = [names[each] for each in dict.fromkeys(by_id[id].depends_on)]
        renamed.append(by_id[id].model_copy(update={"id": name, "depends_on": inputs}))
    return renamed


def _check_size(count: int, limit: int) -> None:
    if not 1 <= count <= limit:
        raise InvalidInput(f"it has {count} subtasks, and must have 1 to {limit}")


def _find_list(text: str, limit: int) -> list[object]:
    if len(text) > MAX_GRAPH_LENGTH:
        raise InvalidInput(f"it is longer than {MAX_GRAPH_LENGTH:,} characters")
    decoder = json.JSONDecoder(strict=False)
    for start in itertools.islice(LIST_START.finditer(text), MAX_STARTS_TRIED):
        try:
            items: list[object] = decoder.raw_decode(text, start.end())[0]
        except (ValueError, RecursionError):
            continue
        _check_size(len(items), limit)
        return items
    raise InvalidInput('it holds no valid JSON of the form {"subtasks": [...]}')
