"""The server's toolsets. Each module here defines one, named `toolset`."""

import importlib
import pkgutil
from collections.abc import Sequence

from runwright.errors import InvalidInput
from runwright.server.toolset import Toolset


def load_toolsets(wanted: Sequence[str]) -> list[Toolset]:
    """Import the toolsets with these names, or all of them if none is named."""
    known = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]
    names = dict.fromkeys(name.lower() for name in wanted or known)
    if unknown := [name for name in names if name not in known]:
        raise InvalidInput(
            f"Unknown toolset {', '.join(unknown)}. --toolsets takes: {', '.join(known)}."
        )
    return [importlib.import_module(f"{__name__}.{name}").toolset for name in names]
