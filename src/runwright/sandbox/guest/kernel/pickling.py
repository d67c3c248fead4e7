"""Pickles a cell's values so that they work in a fresh kernel, and refuses files and the like.

Stored pickles name this module's private functions, so those must keep their names.
"""

from __future__ import annotations

import functools
import importlib
import marshal
import sys
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from . import handles

# Code can't notice whether two variables share a value of these types.
IMMUTABLE = frozenset(
    {str, bytes, int, float, bool, complex, tuple, frozenset, type(None), CodeType}
)
FUNCTION_ATTRIBUTES = (
    *("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__", "__dict__"),
    *(["__type_params__"] if sys.version_info >= (3, 12) else []),
    "__annotate__" if sys.version_info >= (3, 14) else "__annotations__",
)
CachedFunction = type(functools.cache(len))


class LiveObject(TypeError):
    pass


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=5)
        self.mutable: dict[int, object] = {}
        """The mutable objects that were pickled, by id. Variables that share one are aliases."""
        self.files: set[str] = set()
        """The files that the pickled objects could write by themselves."""

    def persistent_id(self, value: object) -> None:
        if type(value) not in IMMUTABLE and _has_identity(value):
            self.mutable[id(value)] = value

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType and value.__globals__ is vars(sys.modules["__main__"]):
            # cloudpickle would give it a private copy of the variables that it names, and
            # would drop the name of its cell.
            arguments = (marshal.dumps(value.__code__), value.__name__, value.__closure__)
            attributes = {name: getattr(value, name) for name in FUNCTION_ATTRIBUTES}
            return _function, arguments, attributes, None, None, _set_attributes
        if kind is CellType:  # Closures that share a variable go on sharing it.
            contents = {}
            with suppress(ValueError):
                contents["cell_contents"] = value.cell_contents
            return _cell, (), contents, None, None, _set_attributes
        if kind is CachedFunction and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        if issubclass(kind, ModuleType) and value.__name__.startswith("sandbox_py."):
            return importlib.import_module, (value.__name__,)
        if kind.__module__.startswith("polars.") and (in_pieces := _reduce_polars(value)):
            return in_pieces
        if not issubclass(kind, (type, ModuleType)):
            if handles.is_handle(value):
                raise LiveObject(kind.__name__)
            self.files |= handles.files_of(value)
        return super().reducer_override(value)


def _has_identity(value: object) -> bool:
    """Whether a pickle copies the value. It only names a library's classes and functions."""
    kind = type(value)
    if issubclass(kind, (type, FunctionType)):
        return value.__module__ == "__main__"
    return not (callable(value) or kind is ModuleType or kind.__module__ == "numpy.dtypes")


def _reduce_polars(value: Any) -> Any:
    """Reduces polars data chunk by chunk.

    Polars would join the chunks on threads, which a fork lacks.
    """
    polars = sys.modules["polars"]
    if type(value) is polars.DataFrame and max(value.n_chunks("all"), default=0) > 1:
        return polars.DataFrame, (value.get_columns(),)
    if type(value) is polars.Series and value.n_chunks() > 1:
        return polars.concat, (value.get_chunks(),)
    return None


def _function(code: bytes, name: str, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(marshal.loads(code), vars(sys.modules["__main__"]), name, None, closure)


def _cell() -> CellType:
    return CellType()


def _cached(function: FunctionType, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _set_attributes(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)
