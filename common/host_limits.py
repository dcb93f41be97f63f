"""How many cores and how much memory this process may use.

A container limits both through control groups (cgroups), which are folders of files.
"""

import math
import os
import re
import resource
from contextlib import suppress
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_SIBLINGS = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
# For cgroups 2 and 1: the files that hold the CPU time allowed in each period, and that period.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
# Likewise: the memory's limit, its use, and the part of the use that is only cached files.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", "inactive_file|active_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file|total_active_file"),
}


def usable_cores(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """More workers than a quota pays for would only use it up sooner, and then all be stopped."""
    limits = [_physical_cores()]
    for group in _own_groups(membership):
        for controller, names in _QUOTA_FILES.items():
            with suppress(OSError, ValueError):  # no such group, or a limit of "max"
                text = " ".join((root / controller / group / name).read_text() for name in names)
                allowed, period = map(int, text.split())
                if allowed > 0:
                    limits.append(math.ceil(allowed / period))
    return min(limits)


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """How much more this process can take before the system, or its container, kills it."""
    limits = [_bytes_in("/proc/meminfo", "MemAvailable")]
    for group in _own_groups(membership):
        for controller, (limit, use, cached) in _MEMORY_FILES.items():
            folder = root / controller / group
            with suppress(OSError, ValueError):
                spare = re.findall(rf"(?m)^(?:{cached}) (\d+)", (folder / "memory.stat").read_text())
                used = int((folder / use).read_text()) - sum(map(int, spare))
                limits.append(int((folder / limit).read_text()) - used)
    for kind, used_as in [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")]:  # ulimit -v, -d
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(most - _bytes_in("/proc/self/status", used_as))
    return max(0, min(limits))


def _bytes_in(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+) kB", Path(file).read_text())[0]) * 1024


def _physical_cores() -> int:
    """A core's second hardware thread adds no memory bandwidth."""
    allowed = os.sched_getaffinity(0)
    try:
        return len({Path(_SIBLINGS.format(cpu)).read_text() for cpu in allowed})
    except OSError:
        return len(allowed)


def _own_groups(membership: Path) -> set[Path]:
    """The groups that this process is in, and all above them: the limits of each apply."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in lines}
    return {each for group in groups for each in (group, *group.parents)}
