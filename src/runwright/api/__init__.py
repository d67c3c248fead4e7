"""The Python API. `runwright` exports its two clients."""
