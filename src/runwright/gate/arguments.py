"""Checks a call's arguments against the tool's schema."""

import contextlib
import functools
import json
from textwrap import shorten
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from runwright.errors import InvalidInput
from runwright.json_values import JsonObject

# Left to the server: these can take a very long time here, and regex dialects differ. Without
# `pattern`, the last two could refuse what is right. So could `multipleOf`, as with 0.07 and 0.01.
UNCHECKED = ("multipleOf", "pattern", "uniqueItems", "not", "if")
MESSAGE_WIDTH = 300


class ArgumentCheck:
    def __init__(self, schema: JsonObject) -> None:
        named = isinstance(schema.get("$schema"), str)
        draft = validators.validator_for(schema if named else {}, Draft202012Validator)
        # With a registry of its own, the validator fetches no `$ref` from the network.
        self._validator = _lenient(draft)(_without_dialect(schema), registry=Registry())

    def __call__(self, arguments: JsonObject) -> JsonObject:
        """Returns the arguments to send. Raises `InvalidInput` if they don't fit.

        A None that the schema refuses is dropped, and JSON text is parsed if that makes it fit.
        """
        if not (errors := self._errors(arguments)):
            return arguments
        mended = dict(arguments)
        for name in {str(error.path[0]) for error in errors if len(error.path) == 1}:
            if mended[name] is None:
                del mended[name]
            elif isinstance(mended[name], str):
                mended[name] = self._parsed(name, mended[name])
        if error := best_match(self._errors(mended)):
            place = error.json_path.removeprefix("$").removeprefix(".")
            message = error.message.replace(repr(error.instance), _brief(error.instance), 1)
            raise InvalidInput(shorten(f"{place}: {message}" if place else message, MESSAGE_WIDTH))
        return mended

    def _parsed(self, name: str, text: str) -> object:
        """Parses JSON text if the value then fits. Models often send numbers or lists as text."""
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text)
            if not any(error.path for error in self._errors({name: value})):
                return value
        return text

    def _errors(self, arguments: JsonObject) -> list[ValidationError]:
        try:
            return list(self._validator.iter_errors(arguments))
        except Exception:
            # The schema itself is broken, in any of many ways. Its server judges the call.
            return []


@functools.cache
def _lenient(draft: Any) -> Any:
    """Returns a draft's validator without the `UNCHECKED` keywords. Making that class is slow."""
    keywords = dict.fromkeys(UNCHECKED, lambda *_: ()) | {"oneOf": draft.VALIDATORS.get("anyOf")}
    return validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


def _without_dialect(schema: JsonObject) -> JsonObject:
    """Drops `$schema`, which would switch jsonschema back to its strict class at a `$ref`."""
    return {key: value for key, value in schema.items() if key != "$schema"}


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
