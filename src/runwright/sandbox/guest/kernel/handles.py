"""Detects objects that stand for a file, whose restored copies could write old state over it.

Many such objects pickle without an error. They are detected by reading their methods' code and the
paths in their attributes, since calling a method to find out could do the damage.
"""

from __future__ import annotations

import copyreg
import io
import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any

IN_MEMORY_FILES = (io.StringIO, io.BytesIO)
CLOSING_METHODS = ("close", "aclose", "__exit__", "__aexit__", "__del__")
PICKLING_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__")
# Python code that uses one of these names is taken to use a file.
FILE_CALL = re.compile(
    r"(fd)?open|connect|write(lines|_\w+)?|dump|save(z\w*|txt|fig)?|truncate|rmtree|copyfile"
    r"|to_(csv|json|parquet|pickle|excel|sql|feather|hdf)|tofile"
)
PATH_ATTRIBUTE = re.compile(r"(.*_)?(file_?(name|path)?|fname|path|dir|directory|folder)", re.I)
FILE_NAME = re.compile(r"[^@:\n]*\w\.[A-Za-z]\w{0,7}")
LIBRARY_CODE = re.compile(r"/(site-packages|dist-packages|lib/python[\d.]+)/")
LONGEST_PATH = 1024


def is_handle(value: object) -> bool:
    """Whether the object has a descriptor, maps a file, or uses a file when it is closed."""
    if issubclass(type(value), IN_MEMORY_FILES) or value is sys.stdout or value is sys.stderr:
        return False
    kind: type = type(value)
    if _is_handle_class(kind) or _is_mapped(value):
        return True
    # The object's `close` may leave the writing to another object, or to C.
    return _is_closable(kind) and any(
        PATH_ATTRIBUTE.fullmatch(name) or os.path.isfile(path) for name, path in _texts(value)
    )


def files_of(value: object) -> set[str]:
    """Returns the paths that the object's methods could write without being given one."""
    kind: type = type(value)
    if (fixed := _fixed_files(kind)) is None:
        return set()
    own = {
        path
        for name, path in _texts(value)
        if _is_used_with_files(kind, name) and (PATH_ATTRIBUTE.fullmatch(name) or _is_file(path))
    }
    return {*own, *fixed, *(os.path.join(f, n) for f in filter(os.path.isdir, own) for n in fixed)}


@cache
def _is_handle_class(kind: type) -> bool:
    # A finalizer frees something that a plain copy of the attributes doesn't own.
    if hasattr(kind, "fileno") or (hasattr(kind, "__del__") and not _pickles_itself(kind)):
        return True
    closing = [_members(kind).get(name) for name in CLOSING_METHODS]
    return _uses_files(_references(kind, closing))


@cache
def _is_closable(kind: type) -> bool:
    """Whether the class has a `close` or the like, and doesn't define its own pickling."""
    methods = map(_members(kind).get, CLOSING_METHODS)
    return any(map(callable, methods)) and not _pickles_itself(kind)


def _pickles_itself(kind: type) -> bool:
    defined = {name for base in kind.__mro__[:-1] for name in vars(base)}
    return kind in copyreg.dispatch_table or not defined.isdisjoint(PICKLING_METHODS)


def _is_mapped(value: Any) -> bool:
    """Whether it is an array whose writes go to a file, which a copy's writes wouldn't reach."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not issubclass(type(value), numpy.ndarray):
        return False
    if isinstance(value, numpy.memmap) and value.filename is not None:
        return True
    base = value
    while isinstance(base, (numpy.ndarray, memoryview)):
        base = base.obj if isinstance(base, memoryview) else base.base
    return isinstance(base, mmap.mmap) and value.flags.writeable


@cache
def _fixed_files(kind: type) -> frozenset[str] | None:
    """Returns the paths written out in the user's own methods, or None if no method uses a file."""
    methods = _methods(kind).values()
    if issubclass(kind, PurePath) or not _uses_files(_references(kind, methods)):
        return None
    own = (each for each in methods if not LIBRARY_CODE.search(each.__code__.co_filename))
    references = filter(_uses_files, (_references(kind, [each]) for each in own))
    texts = {text for found in references for _, value in found if (text := _text(value))}
    return frozenset(filter(_is_file, texts))


@cache
def _is_used_with_files(kind: type, attribute: str) -> bool:
    """Whether a method that reads this attribute, or a caller of that method, uses a file."""
    names, methods = {attribute}, _methods(kind)
    for _ in range(2):
        names |= {name for name, each in methods.items() if names & {*each.__code__.co_names}}
    return _uses_files(_references(kind, [methods[name] for name in names & methods.keys()]))


def _uses_files(found: list[tuple[str, object]]) -> bool:
    return any(map(FILE_CALL.fullmatch, {name for name, _ in found}))


def _references(kind: type, methods: Iterable[object]) -> list[tuple[str, object]]:
    """Returns the names and constants in these methods, and in the functions that they name."""
    found: list[tuple[str, object]] = [("", method) for method in methods]
    seen = set()
    for _, value in found:
        if (value := _function(value)) and value not in seen:
            seen.add(value)
            found += [("", each) for each in value.__defaults__ or ()]
            codes = [value.__code__]
            for code in codes:
                codes += [each for each in code.co_consts if type(each) is CodeType]
                found += [("", each) for each in code.co_consts if each is not value.__doc__]
                for scope in (_members(kind), value.__globals__):
                    found += [(name, scope.get(name)) for name in code.co_names]
    return found


def _function(member: Any) -> FunctionType | None:
    """Returns the function under a method's decorators, or None for any other member."""
    if type(member) in (classmethod, staticmethod, property):
        member = member.fget if type(member) is property else member.__func__
    if type(member) is not FunctionType:
        return None
    return _function(vars(member).get("__wrapped__")) or member


@cache
def _methods(kind: type) -> dict[str, FunctionType]:
    """Returns the methods that can still run once an instance exists."""
    members = {name: _function(each) for name, each in _members(kind).items()}
    return {name: each for name, each in members.items() if each and not name.endswith("init__")}


@cache
def _members(kind: type) -> dict[str, Any]:
    return {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}


@cache
def _slots(kind: type) -> list[str]:
    return [name for name, each in _members(kind).items() if type(each) is MemberDescriptorType]


def _texts(value: object) -> Iterator[tuple[str, str]]:
    """Returns the name and text of each attribute that could be a path."""
    kind: type = type(value)
    attributes: dict[object, object] = {}
    for name in ("__dict__", *_slots(kind)):
        with suppress(AttributeError):
            found = object.__getattribute__(value, name)
            attributes.update(found if name == "__dict__" else {name: found})
    return ((str(name), text) for name, each in attributes.items() if (text := _text(each)))


def _text(value: object) -> str | None:
    text = str(value) if issubclass(type(value), PurePath) else value
    return text if type(text) is str and len(text) <= LONGEST_PATH else None


def _is_file(text: str) -> bool:
    """Whether the text is an existing file's path, or looks like a file's name."""
    return bool(FILE_NAME.fullmatch(text)) or os.path.isfile(text)
