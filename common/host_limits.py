"""What this machine is, and how many cores and how much memory this process may use.

On Linux, a container limits both through control groups (cgroups), which are folders of files.
"""

import math
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil

IS_LINUX = sys.platform == "linux"
NEEDS_LINUX = "Triton kernels and our Llama need Linux: on Windows use WSL, and on a Mac the Colab notebook."

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_SIBLINGS = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
# For cgroups 2 and 1: the files that hold the CPU time allowed in each period, and that period.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
# Likewise: the memory's limit, its use, and the part of the use that is only cached files.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", "inactive_file|active_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file|total_active_file"),
}


def processor_name() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if IS_LINUX else []
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} threads"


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
    return int(psutil.virtual_memory().total)


def available_memory(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """How much more this process can take before the system, or its container, kills it."""
    limits = [psutil.virtual_memory().available]
    for group in _own_groups(membership):
        for controller, (limit, use, cached) in _MEMORY_FILES.items():
            folder = root / controller / group
            with suppress(OSError, ValueError):
                spare = re.findall(rf"(?m)^(?:{cached}) (\d+)", (folder / "memory.stat").read_text())
                used = int((folder / use).read_text()) - sum(map(int, spare))
                limits.append(int((folder / limit).read_text()) - used)
    if IS_LINUX:  # ulimit -v, -d
        use_now = (process := psutil.Process()).memory_info()
        for kind, used in [(psutil.RLIMIT_AS, use_now.vms), (psutil.RLIMIT_DATA, use_now.data)]:
            if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(most - used)
    return max(0, min(limits))


def _physical_cores() -> int:
    """A core's second hardware thread adds no memory bandwidth."""
    if not IS_LINUX:
        return psutil.cpu_count(logical=False) or 1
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
