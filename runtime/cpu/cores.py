"""How many workers are worth starting."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from streamscope.runtime import cgroups

_SIBLINGS = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
# For cgroups 2 and 1: the files that hold the CPU time allowed in each period, and that period.
_QUOTA_LAYOUTS = [("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])]


def usable_cores(root: Path = cgroups.ROOT, membership: Path = cgroups.MEMBERSHIP) -> int:
    """More workers than a quota pays for would only use it up sooner, and then all be stopped."""
    return min([_physical_cores(), *(math.ceil(quota) for quota in _quotas(root, membership))])


def _physical_cores() -> int:
    """A core's second hardware thread adds no memory bandwidth."""
    allowed = os.sched_getaffinity(0)
    try:
        return len({Path(_SIBLINGS.format(cpu)).read_text() for cpu in allowed})
    except OSError:
        return len(allowed)


def _quotas(root: Path, membership: Path) -> Iterator[float]:
    for group in cgroups.own_groups(membership):
        for controller, names in _QUOTA_LAYOUTS:
            try:
                text = " ".join((root / controller / group / name).read_text() for name in names)
                allowed, period = map(int, text.split())
            except (OSError, ValueError):  # no such group, or a limit of "max"
                continue
            if allowed > 0:
                yield allowed / period
