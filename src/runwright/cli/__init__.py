"""The command line."""

import gc
import os

# Collecting the first imports would take 5% of a short command's time. `loading` lowers this again.
gc.set_threshold(500_000)
# Pydantic would read the metadata of every installed package, to look for plugins.
os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
