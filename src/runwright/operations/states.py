"""The states of work that goes on. Operations and runs share them."""

from typing import Literal

ResumableState = Literal["queued", "running", "waiting", "completed", "failed", "canceled"]
"""The states of a run. When its process ends, a run is queued again."""
State = Literal[ResumableState, "interrupted"]
"""Any other operation is `interrupted` when its process ends."""

ACTIVE: tuple[ResumableState, ...] = ("queued", "running")
UNFINISHED: tuple[ResumableState, ...] = (*ACTIVE, "waiting")
