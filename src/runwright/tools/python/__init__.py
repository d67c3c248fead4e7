"""Tools as Python code: names, signatures and the modules under `sandbox_py.servers`."""
