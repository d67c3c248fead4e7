"""Loads this folder as a package and starts the supervisor. Arguments: a socket, library folders.

Nothing of ours goes on `sys.path`, where it could shadow a user's module.
"""

import importlib
import importlib.util
import os
import sys

if __name__ == "__main__":
    sys.path += sys.argv[2:]
    spec = importlib.util.spec_from_file_location(
        "runwright_guest", os.path.join(os.path.dirname(__file__), "__init__.py")
    )
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module("runwright_guest.supervisor").main(int(sys.argv[1]))
