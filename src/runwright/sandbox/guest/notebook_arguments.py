"""Converts a saved notebook's arguments to their annotated types, as for a saved function."""

from __future__ import annotations

import sys
from inspect import Parameter, Signature
from types import FunctionType
from typing import Any

from . import signature
from .type_hints import MODULE, Unsupported


def convert(variables: dict[str, Any], annotations: dict[str, str]) -> None:
    """Replaces each annotated variable's JSON value. Raises `Unsupported` if one doesn't fit.

    A value stays as it is if its type is undefined, or is one that JSON can't stand for.
    """
    sys.modules[MODULE] = sys.modules["__main__"]  # Where the notebook's own types are defined.
    for name, annotation in annotations.items():
        function = FunctionType((lambda: None).__code__, variables)
        parameter = Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        vars(function)["__signature__"] = Signature([parameter])
        try:
            signature.describe(function, "")
        except Unsupported:
            continue
        variables.update(signature.converted(function, "", {name: variables[name]}))
