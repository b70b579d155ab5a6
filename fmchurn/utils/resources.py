"""The memory and the cores that this process may use, and thread pools of that size."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat, takewhile
from pathlib import Path

import psutil

from fmchurn.exceptions import ResourceError

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For TensorFlow's code, compiler and thread stacks. Its thread count ignores any CPU quota.
LIBRARY_ADDRESS_SPACE_BYTES = 2.6e9 + 0.1e9 * (os.process_cpu_count() or 1)


def _read_cgroup_files(controller: str, *names: str) -> Iterator[list[str]]:
    """Yield the words of the named files, for this process's control group and each ancestor."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, group_name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2, or version 1
            group = Path(group_name.lstrip("/"))
            for root in {CGROUPS / controllers, CGROUPS / controller} if controllers else [CGROUPS]:
                for directory in [group, *group.parents]:  # a container may expose only the root
                    paths = filter(Path.exists, (root / directory / name for name in names))
                    yield [word for path in paths for word in path.read_text().split()]


def get_total_memory() -> int:
    """Return the machine's memory in bytes, or the lowest limit of a container or a batch job."""
    groups = _read_cgroup_files("memory", "memory.max", "memory.limit_in_bytes")
    limits = [int(word) for words in groups for word in words if word.isdecimal()]
    return min([psutil.virtual_memory().total, *limits])


def get_address_space_limit() -> int | None:
    """Return Linux's `ulimit -v` limit in bytes, or None if there is none."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return None
    limit, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
    return None if limit == psutil.RLIM_INFINITY else limit


def require_memory(data_bytes: float, subject: str, hint: str, library_bytes: float = 0) -> None:
    """Raise unless `data_bytes` plus `library_bytes` fit. `subject` is a plural noun phrase."""
    if (required := data_bytes + library_bytes) > (available := get_total_memory()):
        message = f"{subject} need about {required / 1e9:,.1f} GB of memory"
        raise ResourceError(f"{message}, and this machine has {available / 1e9:.1f} GB; {hint}")
    require_address_space(data_bytes, subject, f"raise it, or {hint}")


def require_address_space(data_bytes: float, subject: str, hint: str) -> None:
    """Raise unless `data_bytes` and TensorFlow fit, because it crashes if an allocation fails."""
    required, limit = data_bytes + LIBRARY_ADDRESS_SPACE_BYTES, get_address_space_limit()
    if limit is not None and required > limit:
        message = f"{subject} need about {required / 1e9:,.1f} GB of address space"
        raise ResourceError(f"{message}, and `ulimit -v` allows {limit / 1e9:.1f} GB; {hint}")


def count_cores() -> int:
    """Return the cores that this process may use, by its affinity and its container's quota."""
    groups = _read_cgroup_files("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    quotas = [words for words in groups if len(words) == 2 and words[0].isdecimal()]  # not max, -1
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas]
    return min([os.process_cpu_count() or 1, *limits])


THREAD_COUNT = min(count_cores(), 8)  # NumPy, Arrow and TensorFlow release the GIL to compute


def map_in_threads[A, B](
    function: Callable[[A], B],
    items: Iterable[A],
    thread_count: int = THREAD_COUNT,
    lookahead: int = 0,
) -> Iterator[B]:
    """Yield the results in order, computing at most `thread_count + lookahead` in advance."""
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield from pool.map(function, items, buffersize=thread_count + lookahead)
    finally:  # `with` would wait for the running calls, which delays Ctrl-C and errors
        pool.shutdown(wait=False, cancel_futures=True)


def prefetch[A](items: Iterator[A], lookahead: int = 0) -> Iterator[A]:
    """Yield `items`, none of which is None, while a thread produces the next `1 + lookahead`."""
    results = map_in_threads(lambda _: next(items, None), repeat(None), 1, lookahead)
    return takewhile(lambda item: item is not None, results)  # type: ignore[arg-type]
