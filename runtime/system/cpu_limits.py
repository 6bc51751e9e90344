"""The number of cores that this process may use, and the same limit for every library's pool."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from mmedge.runtime.errors import MmedgeError, format_value

# PyTorch and Arrow read OpenMP's variable too. The tokenizer's pool is Rayon's.
_POOL_VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"


def get_cpu_count() -> int:
    """MMEDGE_THREADS if it is set, else the CPU affinity, limited by the container's quota."""
    if not (value := os.environ.get("MMEDGE_THREADS", "").strip()):
        return min(_count_available_cores(), read_cpu_quota() or sys.maxsize)
    if not (value.isdecimal() and int(value)):
        raise MmedgeError(
            f"MMEDGE_THREADS is {format_value(value)}. Expected an integer of at least 1."
        )
    return int(value)


def _count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def read_cpu_quota(root: Path = Path("/")) -> int | None:
    """The lowest quota of this process's cgroup and its ancestors, rounded up to whole cores."""
    return min(map(math.ceil, _iter_cgroup_quotas(root)), default=None)


def _iter_cgroup_quotas(root: Path) -> Iterator[float]:
    membership_path = root / "proc/self/cgroup"
    for line in membership_path.read_text().splitlines() if membership_path.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2.
            mount, file_names = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see the host's path, while its own cgroup is the root of the mount.
        for group in (Path(name.lstrip("/")), *Path(name.lstrip("/")).parents):
            with suppress(OSError):
                text = " ".join((mount / group / file).read_text() for file in file_names)
                quota, period = text.split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)


def limit_thread_pools() -> None:
    """Lower each library's pool to `get_cpu_count()` threads. By default they use every core."""
    if (thread_count := get_cpu_count()) >= _count_available_cores():
        return
    from PIL import AvifImagePlugin
    from threadpoolctl import ThreadpoolController

    AvifImagePlugin.DEFAULT_MAX_THREADS = thread_count
    for name in _POOL_VARIABLES:  # For the libraries that have not started yet.
        value = os.environ.get(name, "")
        if not (value.isdecimal() and 0 < int(value) <= thread_count):
            os.environ[name] = str(thread_count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(min(thread_count, torch.get_num_threads()))
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.set_cpu_count(min(thread_count, pyarrow.cpu_count()))
    for library in ThreadpoolController().lib_controllers:  # BLAS and OpenMP.
        library.set_num_threads(min(thread_count, library.num_threads))
