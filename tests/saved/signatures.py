"""Generated annotations with JSON values for them, and what pydantic makes of each pair."""

import json
import sys
from functools import cache
from types import ModuleType

from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

# It runs on Python 3.9 without pydantic.
STANDARD = """
import enum
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import *
from uuid import UUID

class Size(enum.Enum):
    SMALL, LARGE = "s", "l"

class Level(enum.IntEnum):
    LOW, HIGH = 2, 3  # Not 1, for which pydantic would take `true`.

@dataclass
class Charge:
    kind: Literal["charge"]
    cents: int

@dataclass
class Refund:
    kind: Literal["refund"]
    cents: int
    day: Optional[date] = None

@dataclass
class Amount:
    cents: float = 0.5

@dataclass
class Node:
    size: Size
    children: List["Node"] = field(default_factory=list)
    depth: int = field(default=0, init=False)

class Dated(TypedDict, total=False):
    cents: Decimal
    day: datetime

Id = NewType("Id", int)

def shown(value):
    if is_dataclass(value):
        return [type(value).__name__, [shown(getattr(value, f.name)) for f in fields(value)]]
    if isinstance(value, dict):
        return ["dict", sorted(([shown(k), shown(v)] for k, v in value.items()), key=str)]
    if isinstance(value, (list, tuple, set, frozenset)):
        items = [shown(each) for each in value]
        is_set = isinstance(value, (set, frozenset))
        return [type(value).__name__, sorted(items, key=str) if is_set else items]
    return [type(value).__name__, str(value)]
"""
WITH_PYDANTIC = """
from annotated_types import Gt, MaxLen
from pydantic import BaseModel, Field

class Card(BaseModel):
    kind: Literal["card"]
    cents: int = Field(ge=0)

class Coded(TypedDict):
    code: Annotated[str, Field(pattern="^s")]
"""


def records(required, optional=None):
    return st.fixed_dictionaries(required, optional=optional or {})


def picks(*values):
    return st.sampled_from(values)


WHOLE, TEXT = picks(0, 1, 2, -7, 2**70), picks("s", "l", "", "too long", "1", "é")
DAYS = picks("2026-11-02", "2024-02-29", "2026-02-30")
MOMENTS = picks("2026-11-02T09:00:00Z", "2026-11-02T09:00:01.5+0100", "2026-11-02 09:00")
NODES = st.recursive(
    records({"size": TEXT}),
    lambda inner: records({"size": picks("s"), "children": st.lists(inner, max_size=2)}),
    max_leaves=3,
)
HASHABLE = {
    "int": WHOLE,
    "Id": WHOLE,
    "float": picks(0.5, 2.0, 3),
    "bool": st.booleans(),
    "str": TEXT,
    "date": DAYS,
    "datetime": MOMENTS,
    "time": picks("09:00", "09:00:30.25", "23:59:59Z", "25:00"),
    "Decimal": picks("1.10", "12345678901234567890.12", 0.1, 3, "NaN"),
    "UUID": picks("12345678-1234-5678-1234-567812345678"),
    "Path": picks("a/b.txt"),
    "Size": TEXT,
    "Level": WHOLE,
    "Literal['s', 'x']": TEXT,
    "Literal[2, -7]": WHOLE,
}
RECORDS = {
    "None": st.none(),
    "Charge": records({"kind": picks("charge"), "cents": WHOLE}),
    "Refund": records({"kind": picks("refund"), "cents": WHOLE}, {"day": DAYS}),
    "Amount": records({}, {"cents": WHOLE}),
    "Dated": records({}, {"cents": WHOLE, "day": MOMENTS}),
    "Node": NODES,
}
CONSTRAINED = {
    "Card": records({"kind": picks("card"), "cents": WHOLE}),
    "Coded": records({"code": TEXT}),
    "Annotated[Optional[str], Field(max_length=3)]": TEXT | st.none(),
    "Annotated[int, Gt(0), 'A count']": WHOLE,
    "Annotated[List[int], MaxLen(1)]": st.lists(WHOLE, max_size=2),
    "Annotated[float, Field(multiple_of=0.01)]": picks(0.07, 0.075),
    "Annotated[Decimal, Field(decimal_places=1)]": HASHABLE["Decimal"],
    "Annotated[date, Field(gt=date(2025, 1, 1))]": DAYS,
    "Annotated[Union[Charge, Refund], Field(discriminator='kind')]": RECORDS["Refund"],
}
STRAYS = st.one_of(*HASHABLE.values(), *RECORDS.values(), picks([], {"cnets": 1}))


def types(leaves):
    """Each is an annotation, and a strategy for values that mostly fit it."""

    def lists(pair, form):
        return form.format(pair[0]), st.lists(pair[1], max_size=2)

    def pairs(a, b):
        return f"Tuple[{a[0]}, {b[0]}]", st.tuples(a[1], b[1]).map(list)

    def dicts(key, item):
        keys = HASHABLE[key].map(str)
        return f"Dict[{key}, {item[0]}]", st.dictionaries(keys, item[1], max_size=2)

    def unions(members):
        hints, values = zip(*members, strict=True)
        return f"Union[{', '.join(hints)}]", st.one_of(values)

    def extended(inner):
        return st.one_of(
            st.lists(inner, min_size=2, max_size=4).map(unions),
            st.builds(lists, inner, picks("list[{}]", "Sequence[{}]", "tuple[{}, ...]")),
            st.builds(pairs, inner, inner),
            st.builds(dicts, picks("str", "int", "date", "Size"), inner),
        )

    sets = st.builds(lists, picks(*HASHABLE.items()), picks("set[{}]", "frozenset[{}]"))
    return st.recursive(picks(*leaves.items()) | sets, extended, max_leaves=6)


@st.composite
def cases(draw, leaves):
    hint, values = draw(types(leaves))
    return hint, [draw(each) for each in (values, values, values, STRAYS)]


@cache
def reference():
    module = sys.modules["reference"] = ModuleType("reference")
    backport = "from typing import *\nfrom typing_extensions import TypedDict"
    exec((STANDARD + WITH_PYDANTIC).replace("from typing import *", backport), vars(module))
    return module


def check(hint, value, got):
    """`got` is what `shown` made of main's argument, or None if the value was refused.

    What pydantic accepts in strict mode must be accepted, and give pydantic's value. What it
    refuses in lax mode must be refused.
    """
    adapter = TypeAdapter(eval(hint, vars(reference())))

    def read(strict):
        try:
            text = json.dumps(value)
            return reference().shown(adapter.validate_json(text, strict=strict, extra="forbid"))
        except ValidationError:
            return None

    strict, lax = read(True), read(False)
    assert got in (strict, lax), f"{hint} given {value}: {got}, but pydantic has {strict} or {lax}"
