"""Loads this folder as the package `runwright_guest`, and calls `MODULE.main(ARGUMENT)`.

The argument is JSON. The folder is taken off `sys.path`, where it could shadow a user's module.
"""

import sys

if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry != __file__.rpartition("/")[0]]
    import importlib.util
    import json
    import os

    spec = importlib.util.spec_from_file_location(
        "runwright_guest", os.path.join(os.path.dirname(__file__), "__init__.py")
    )
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"runwright_guest.{sys.argv[1]}").main(json.loads(sys.argv[2]))
