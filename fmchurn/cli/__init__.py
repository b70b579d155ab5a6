"""The commands. Only they import this package, so it may configure their process."""

import os

from fmchurn.utils.resources import get_address_space_limit

# Arrow's default allocator reserves 1 GB, which `ulimit -v` counts. Arrow reads this on import.
if get_address_space_limit() is not None:
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
