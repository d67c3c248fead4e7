"""Finds numbers that a task learned from its data, and that a tool's code has as literals.

Such a tool would pass any trial on the same data, and send the same total every day.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from runwright.planner.records import Step, TaskRecord

NUMBER = re.compile(r"(?<![\d.,])\d{1,30}(?:[.,]\d{1,30}){0,9}(?!\d)")
DATE = re.compile(r"\b(?:19|20)\d\d[-/]\d\d?(?:[-/]\d\d?)?(?!\d)")
COUNT = re.compile(r"(?:^|\s)(\d)(?=\s+[^\W\d])")
"""Finds a digit before a word, as in "2 invoices". Any other single digit is taken for an index."""
UNITS = frozenset(map(Decimal, (10, 12, 24, 60, 100, 365, 1000, 1024, 3600, 86400)))


@dataclass(frozen=True)
class WrittenOut:
    results: list[str]
    """Numbers that were results of the task, so the code must compute them."""
    doubtful: list[str]
    """Numbers and dates that may also be constants, such as an id or a duration."""


def written_out(tree: ast.Module, tasks: Sequence[TaskRecord]) -> WrittenOut:
    steps = [step for task in tasks for step in task.steps]
    asked = [[task.task, task.context] for task in tasks]
    given = numbers_in([asked, _before_any_result(steps)])
    sent = [call.arguments for step in steps for call in step.tool_calls if call.may_have_acted]
    said = numbers_in([sent, tasks[-1].ending]) - given
    code_steps = [step for step in steps if step.type == "sandbox"]
    shown = [[step.output.get("data"), step.output.get("printed")] for step in code_steps]
    words = [each for each in _leaves(sent) if len(str(each).split()) == 1]
    maybe_constant = UNITS | (numbers_in(words) - numbers_in(shown))

    results, doubtful = [], []
    for value in _constants(tree):
        for spelling in NUMBER.findall(DATE.sub("", value := str(value))):
            if not (numbers := _readings(spelling) & said):
                continue
            if len(spelling) == 1:
                doubtful += [spelling] if spelling in COUNT.findall(value) else []
            elif numbers & maybe_constant:
                doubtful.append(spelling)
            else:
                results.append(spelling)
        doubtful += [date for date in DATE.findall(value) if date not in str(asked)]
    return WrittenOut(list(dict.fromkeys(results)), list(dict.fromkeys(doubtful)))


def numbers_in(value: Any) -> set[Decimal]:
    """Finds the numbers in a JSON value, also inside its texts. Dates are left out."""
    texts = (DATE.sub("", str(leaf)) for leaf in _leaves(value))
    return {number for text in texts for each in NUMBER.findall(text) for number in _readings(each)}


def _readings(spelling: str) -> set[Decimal]:
    """Returns the numbers that a spelling may mean: 1,234.50 and 1.234,50 are both 1234.5.

    A spelling that fits neither style is read as a list of numbers.
    """
    readings = set()
    for group, point in (",.", ".,"):
        if re.fullmatch(rf"(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{point}]\d+)?", spelling):
            readings.add(Decimal(spelling.replace(group, "").replace(point, ".")))
    return readings or set(map(Decimal, re.split("[.,]", spelling)))


def _before_any_result(steps: Sequence[Step]) -> list[Any]:
    """Returns the commands that the model wrote before it saw any data."""
    commands = []
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        commands.append(step.command)
        if step.type in ("tool", "sandbox") and (not following or following.number != step.number):
            break
    return [{**each, "summary": None} for each in commands]


def _leaves(value: Any) -> Iterator[str | float]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield value


def _constants(tree: ast.Module) -> Iterator[str | float]:
    """Yields the code's literals, except for docstrings and formats such as `.2f`."""
    unused: set[ast.AST] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Constant() as docstring):
                unused.add(docstring)
            case ast.FormattedValue(format_spec=ast.AST() as spec):
                unused.update(ast.walk(spec))
            case ast.Constant(value) if node not in unused:
                yield from _leaves(value)
