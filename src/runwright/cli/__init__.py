"""The command line."""

import gc

# At Python's threshold of 700, a short command would spend 5% of its time collecting its imports.
gc.set_threshold(20_000)
