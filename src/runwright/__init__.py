"""runwright: the workbench that an AI agent plugs into.

The Python API is imported on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from runwright.errors import (
    Conflict,
    InvalidInput,
    LimitExceeded,
    NotFound,
    RunwrightError,
    Unavailable,
)

if TYPE_CHECKING:
    from runwright.api.approvals import Approval, Decision
    from runwright.api.blocking import Runwright
    from runwright.api.client import AsyncRunwright

__version__ = "0.3.0"
__all__ = [
    "Approval",
    "AsyncRunwright",
    "Conflict",
    "Decision",
    "InvalidInput",
    "LimitExceeded",
    "NotFound",
    "Runwright",
    "RunwrightError",
    "Unavailable",
]

_MODULES = {
    "Runwright": "runwright.api.blocking",
    "AsyncRunwright": "runwright.api.client",
    "Approval": "runwright.api.approvals",
    "Decision": "runwright.api.approvals",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
