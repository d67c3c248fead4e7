"""`sandbox_py.each`, and a saved tool's `state`, which holds only what comes back equal."""

from __future__ import annotations

import asyncio
import base64
import contextvars
import functools
import inspect
import json
import math
import os
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from . import failures, sandbox_py, tracebacks

KEYS_AT_ONCE = 500
MOST_ERROR_CHARACTERS = 3000
FIXES = {
    "set": "Store `sorted(it)`, and read it with `set(...)`",
    "frozenset": "Store `sorted(it)`, and read it with `frozenset(...)`",
    "tuple": "Store `list(it)`",
    "date": "Store `it.isoformat()`",
    "datetime": "Store `it.isoformat()`",
}

are_stored = False
"""Whether handled items are remembered, as they are only in a saved tool."""

_open_item: contextvars.ContextVar[_OpenItem | None] = contextvars.ContextVar("item", default=None)
_turns: weakref.WeakKeyDictionary[Any, asyncio.Lock] = weakref.WeakKeyDictionary()
"""Items run one at a time: by event loop at the top, and below that by the item around them."""
_Listings = dict[tuple[str, str], tuple[Any, Any]]
"""The function and item that each key was first listed with, by the function's name and the key."""
_listed_outside_items: _Listings = {}


class State(dict[str, Any]):
    """A dict that refuses a value at once if a later run would get another."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self or self[key] is not value:
            as_json({key: value})
        super().__setitem__(key, value)

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *other: Any, **more: Any) -> None:
        for key, value in dict(*other, **more).items():
            self[key] = value

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return dict, (dict(self),)


def as_json(state: Any) -> dict[str, Any]:
    """Returns a copy of the state as a later run gets it. Raises if that would differ."""
    with failures.unseen(when=True):
        try:
            copy: dict[str, Any] = json.loads(json.dumps(state, allow_nan=False))
            if copy == state and isinstance(state, dict):
                return copy
        except (TypeError, ValueError, RecursionError):
            pass
        problem = _first_problem(state, "state", 0) or "state is no dict. Change it in place"
    raise TypeError(f"{problem}. state keeps only JSON data.")


def _first_problem(value: Any, place: str, depth: int) -> str | None:
    if depth > 100:
        return f"{place[:100]} contains itself, or is nested too deeply"
    if isinstance(value, dict):
        for key in (key for key in value if not isinstance(key, str)):
            return f"{place} has the key {key!r}, which would come back as text. Use `str(key)`"
    if isinstance(value, (dict, list)):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        found = (_first_problem(each, f"{place}[{key!r}]", depth + 1) for key, each in parts)
        return next(filter(None, found), None)
    if isinstance(value, float):
        return None if math.isfinite(value) else f"{place} is {value}. Store None in its place"
    if value is None or isinstance(value, (str, int)):
        return None
    kind = type(value).__name__
    return f"{place} is a {kind}, which would not come back. {FIXES.get(kind, 'Store `str(it)`')}"


class _OpenItem:
    """An item that is being handled."""

    def __init__(self) -> None:
        self.outer = _open_item.get()
        self.listed: _Listings = {}
        self.state_before = as_json(sandbox_py.state)


def place() -> dict[str, Any]:
    """Says which items and `once` are around the running code. A task beside `each` is in none."""
    count, item = 0, _open_item.get()
    while item:
        count, item = count + 1, item.outer
    return {"item_depth": count, "once": sandbox_py._open_once.get()}


async def each(
    items: Iterable[Any], function: Callable[[Any], Any], key: Callable[[Any], Any] | None
) -> list[Any]:
    if isinstance(items, (str, bytes)) or not callable(function):
        raise TypeError("each takes a list and a function, as in `await each(paths, load)`.")
    handler, listed = _name_of(function), _by_key(items, key)
    ask = sandbox_py._ask_host if are_stored else None
    if ask is None:
        return await _each_without_memory(listed, function)
    _check_told_apart(handler, function, listed)
    owner = _open_item.get() or asyncio.get_running_loop()
    turn, keys, results = _turns.setdefault(owner, asyncio.Lock()), list(listed), []
    # A replay skips the items that are done, which must not change what `random` gives the rest.
    seed = random.getrandbits(128)
    for start in range(0, len(keys), KEYS_AT_ONCE):
        some = keys[start : start + KEYS_AT_ONCE]
        async with turn:
            unhandled = await ask("unhandled_items", handler=handler, keys=some)
        for name in (name for index, name in enumerate(some) if unhandled[index]):
            async with turn:
                begun = await ask("begin_item", handler=handler, key=name)
                if "ended" in begun:
                    results += _replay(name, begun["ended"])
                elif begun:
                    random.seed(f"{seed} {name!a}")
                    results += await _handle(ask, name, listed[name], function)
    random.seed(seed)
    return results


async def _handle(ask: Any, name: str, value: Any, function: Callable[[Any], Any]) -> list[Any]:
    """Returns the item's result in a list, or an empty list if the item has failed."""
    item = _OpenItem()
    token = _open_item.set(item)
    try:
        result = await _call(function, value)
        before, after = item.state_before, as_json(sandbox_py.state)
        same = {k for k in before if k in after and json.dumps(before[k]) == json.dumps(after[k])}
        changes = {
            "changed": {key: after[key] for key in after if key not in same},
            "removed": [key for key in before if key not in after],
        }
        await ask("end_item", **changes, result=_pickled(result))
    except Exception as error:
        _undo_changes(item.state_before)
        report = tracebacks.shorten(tracebacks.describe(error), MOST_ERROR_CHARACTERS)
        print(f"The item {name} failed: {type(error).__name__}: {error}"[:1000], file=sys.stderr)
        await ask("fail_item", error=report)
        return []
    except BaseException as error:
        _undo_changes(item.state_before)
        await ask("fail_item", error=f"It was interrupted by {type(error).__name__}.")
        raise
    finally:
        _open_item.reset(token)
    _keep_through_undo(changes)
    return [result]


async def _call(function: Callable[[Any], Any], value: Any) -> Any:
    """A failed call that the function doesn't check fails the item, and nothing after it."""
    with failures.raising_unchecked():
        result = function(value)
        return await result if inspect.isawaitable(result) else result


async def _each_without_memory(listed: dict[str, Any], function: Callable[[Any], Any]) -> list[Any]:
    results, errors = [], {}
    for name, value in listed.items():
        try:
            results.append(await _call(function, value))
        except Exception as error:
            errors[name] = error
    if errors:
        names = ", ".join(errors)[:1000]
        raise RuntimeError(f"These items failed: {names}") from next(iter(errors.values()))
    return results


def _replay(name: str, ending: dict[str, Any]) -> list[Any]:
    """Gives an item that an earlier attempt handled its effect on the state, and its result."""
    _apply(ending, sandbox_py.state)
    _keep_through_undo(ending)
    if ending["result"] is None:
        print(f"The result of the item {name} was lost in a restart.", file=sys.stderr)
        return []
    return [pickle.loads(base64.b64decode(ending["result"]))]


def _pickled(result: Any) -> str | None:
    """Only this tool's own code reads it again, in its sandbox."""
    try:
        return base64.b64encode(pickle.dumps(result)).decode()
    except Exception:
        return None


def _apply(changes: dict[str, Any], state: dict[str, Any]) -> None:
    for key in changes["removed"]:
        state.pop(key, None)
    for key, value in as_json(changes["changed"]).items():
        _put_in_place(state, key, value)


def _undo_changes(before: dict[str, Any]) -> None:
    removed = [key for key in sandbox_py.state if key not in before]
    _apply({"changed": before, "removed": removed}, sandbox_py.state)


def _put_in_place(holder: dict[str, Any], key: str, value: Any) -> None:
    """Keeps a list or dict that is there, since the code may hold it in a variable."""
    old = holder.get(key)
    if isinstance(old, list) and isinstance(value, list):
        old[:] = value
    elif isinstance(old, dict) and isinstance(value, dict):
        for gone in [name for name in old if name not in value]:
            del old[gone]
        for name, inner in value.items():
            _put_in_place(old, name, inner)
    else:
        holder[key] = value


def _keep_through_undo(changes: dict[str, Any]) -> None:
    """An inner item's changes are stored, so they stay even if an item around it fails."""
    item = _open_item.get()
    while item:
        _apply(changes, item.state_before)
        item = item.outer


def _by_key(items: Iterable[Any], key_of: Callable[[Any], Any] | None) -> dict[str, Any]:
    listed: dict[str, Any] = {}
    for item in items:
        name = _as_key(key_of(item) if key_of else item)
        if name in listed and listed[name] != item:
            raise ValueError(
                f"Two items have the key {name[:200]!r}. Give `key` what sets them apart."
            )
        listed[name] = item
    return listed


def _as_key(key: Any) -> str:
    if isinstance(key, (tuple, list)):
        return json.dumps([_as_key(part) for part in key], ensure_ascii=False)
    is_plain = isinstance(key, (str, int, os.PathLike))
    if is_plain or type(key).__name__ in ("date", "datetime", "UUID", "Decimal"):
        return str(key)
    raise TypeError(
        f"An item's key is a {type(key).__name__}. Give each a key that is text or a whole number "
        'and is the same in every run, as in `key=lambda item: item["id"]`.'
    )


def _name_of(function: Any) -> str:
    """Keys are stored with this name, so that two functions can each handle the same item."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", "")
    if name == "<lambda>":
        return next(iter(function.__code__.co_names + function.__code__.co_freevars), "")
    return str(name)


def _check_told_apart(handler: str, function: Any, listed: dict[str, Any]) -> None:
    earlier = outer.listed if (outer := _open_item.get()) else _listed_outside_items
    for name, item in listed.items():
        if earlier.setdefault((handler, name), (function, item)) != (function, item):
            raise ValueError(
                f"Two calls of each handle the key {name[:200]!r} with {handler or 'a lambda'}, so "
                "the second would skip it. Give them different keys, or functions of their own."
            )
