"""The shape of JSON data: how it is read from a value, joined with another, and written."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice

from runwright.json_values import JsonObject, as_object
from runwright.tools.learned.keys import field_names

MAX_DEPTH = 6
MAX_FIELDS = 120
MAX_VALUES = 600
"""How many values of one result are looked at. It is also the most parts that a shape keeps."""
SAMPLES = 5
"""How many items of a list are looked at, or entries of an object whose keys are data."""


@dataclass(frozen=True, slots=True)
class Shape:
    """What a value has been seen to be. With nothing set, nothing is known."""

    scalars: frozenset[str] = frozenset()
    items: Shape | None = None
    """If it has been a list, the shape of its items."""
    fields: dict[str, Shape] | None = None
    """If it has been an object, the shapes of its fields."""
    optional: frozenset[str] = frozenset()
    others: Shape | None = None
    """The shape of the values under those of the object's keys that are data."""

    @property
    def kinds(self) -> set[str]:
        """The kinds of value that it can be, apart from null."""
        containers = {"list": self.items, "dict": self.fields}
        kinds = {name for name, part in containers.items() if part is not None}
        return kinds | {"float" if each == "int" else each for each in self.scalars - {"None"}}


UNKNOWN = Shape()
SCALARS: dict[type, Shape] = {
    kind: Shape(frozenset([kind.__name__.removesuffix("Type")]))
    for kind in (str, int, float, bool, type(None))
}


class ShapeReader:
    """Reads one result's shape from a sample of it, at a cost that its size doesn't change."""

    def __init__(self, own_words: frozenset[str], sent: Collection[str]) -> None:
        self._own_words = own_words
        self._sent = sent
        self._left = MAX_VALUES

    def of(self, value: object, depth: int = 0, sibling: object = None) -> Shape:
        self._left -= 1
        if not isinstance(value, dict | list):
            return SCALARS.get(type(value), UNKNOWN)
        if depth == MAX_DEPTH or self._left < 0:
            return UNKNOWN
        if isinstance(value, list):
            return Shape(items=self._of_sample(value[:: len(value) // SAMPLES + 1], depth))
        return self._of_object(value, depth, as_object(sibling))

    def _of_object(self, value: JsonObject, depth: int, sibling: JsonObject) -> Shape:
        is_small = len(value) <= MAX_FIELDS
        names = field_names(value, self._own_words, self._sent, sibling) if is_small else []
        fields = {name: self.of(value[name], depth + 1, sibling.get(name)) for name in names}
        if len(fields) == len(value):
            return Shape(fields=fields)
        others = islice((each for key, each in value.items() if key not in fields), SAMPLES)
        return Shape(fields=fields, others=self._of_sample(list(others), depth))

    def _of_sample(self, values: list[object], depth: int) -> Shape:
        shapes: list[Shape] = []
        for at, value in enumerate(values):
            if shapes and self._left < MAX_VALUES * 3 / 4:  # The rest is for the fields to come.
                break
            shapes.append(self.of(value, depth + 1, values[at - 1] if values[1:] else None))
        return reduce(joined, shapes, UNKNOWN)


def joined(old: Shape, new: Shape, *, follow: bool = False) -> Shape:
    """Returns the shape that covers both.

    With `follow`, what `new` contradicts is dropped: a type that has changed, and a field that has
    always been there and is gone while another has come.
    """
    if old == new or new == UNKNOWN:
        return old
    if follow and old.kinds and not new.kinds <= old.kinds:
        return new

    def both(first: Shape | None, second: Shape | None) -> Shape | None:
        return joined(first, second, follow=follow) if first and second else first or second

    scalars = old.scalars | new.scalars
    scalars -= {"int"} if "float" in scalars else set()
    result = Shape(scalars, both(old.items, new.items), others=both(old.others, new.others))
    if old.fields is None or new.fields is None:
        only = new if old.fields is None else old
        return replace(result, fields=only.fields, optional=only.optional)
    gone, come = old.fields.keys() - new.fields.keys(), new.fields.keys() - old.fields.keys()
    is_renamed = follow and bool(come and gone - old.optional)
    fields = {
        name: joined(old.fields.get(name, UNKNOWN), new.fields.get(name, UNKNOWN), follow=follow)
        for name in old.fields | new.fields
        if not (is_renamed and name in gone)
    }
    fields = dict(islice(fields.items(), MAX_FIELDS))
    optional = old.optional | new.optional | (set() if is_renamed else gone | come)
    return replace(result, fields=fields, optional=frozenset(optional & fields.keys()))


def bounded(shape: Shape) -> Shape:
    """Cuts off a shape's deepest levels, until it has no more parts than one result can give."""
    for depth in range(MAX_DEPTH, 0, -1):
        if _size(shape) <= MAX_VALUES + MAX_FIELDS:
            break
        shape = _cut(shape, depth)
    return shape


def written(shape: Shape, width: int) -> str:
    """Writes a shape as signatures write types, as deeply as fits in about `width` characters."""
    for depth in range(MAX_DEPTH, 0, -1):
        if len(text := _written(shape, depth, MAX_FIELDS)) <= width:
            return text
    return _written(shape, 1, width // 25)


def _written(shape: Shape, depth: int, most_fields: int) -> str:
    """`depth` counts the levels of objects whose fields are written."""
    options = sorted(shape.scalars - {"None"})
    if shape.items:
        options.append(f"list[{_written(shape.items, depth, most_fields)}]")
    if shape.fields and depth:
        parts = [
            f"{name + '?' * (name in shape.optional)!r}: {_written(each, depth - 1, most_fields)}"
            for name, each in islice(shape.fields.items(), most_fields)
        ]
        if shape.others and len(parts) == len(shape.fields):
            parts.append(f"str: {_written(shape.others, depth - 1, most_fields)}")
        options.append(f"{{{', '.join(parts + ['...'] * (len(shape.fields) > most_fields))}}}")
    elif shape.others and depth:
        options.append(f"dict[str, {_written(shape.others, depth, most_fields)}]")
    elif shape.fields is not None:
        options.append("dict")
    # A field that has only ever been null may hold anything.
    return " | ".join((options or ["Any"]) + ["None"] * ("None" in shape.scalars))


def _size(shape: Shape) -> int:
    parts = (shape.items, shape.others, *(shape.fields or {}).values())
    return 1 + sum(_size(part) for part in parts if part)


def _cut(shape: Shape, depth: int) -> Shape:
    if depth == 0:
        return UNKNOWN if shape.items or shape.fields is not None else shape
    return replace(
        shape,
        items=shape.items and _cut(shape.items, depth - 1),
        fields=shape.fields and {name: _cut(of, depth - 1) for name, of in shape.fields.items()},
        others=shape.others and _cut(shape.others, depth - 1),
    )
