"""The five modes. Each adds nodes to the run, asks them, and gives the final answer."""

from collections.abc import Awaitable, Callable

from runwright.runs.crew import Answer, Crew
from runwright.runs.modes.cascade import cascade
from runwright.runs.modes.collective import collective
from runwright.runs.modes.single import single
from runwright.runs.modes.split import plan, swarm

MODES: dict[str, Callable[[Crew], Awaitable[Answer]]] = {
    mode.__name__: mode for mode in (single, collective, cascade, plan, swarm)
}
