"""How much more memory this process can take before the system, or its container, kills it."""

import re
from pathlib import Path

from streamscope.runtime import cgroups

# For cgroups 2 and 1: the limit, the use, and the part of the use that is only cached files.
_LAYOUTS = [
    ("", "memory.max", "memory.current", "inactive_file|active_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file|total_active_file"),
]


def available_memory(root: Path = cgroups.ROOT, membership: Path = cgroups.MEMBERSHIP) -> int:
    rooms = [int(re.findall(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())[0]) * 1024]
    for group in cgroups.own_groups(membership):
        for controller, limit, use, cached in _LAYOUTS:
            folder = root / controller / group
            try:
                spare = re.findall(
                    rf"^(?:{cached}) (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE
                )
                used = int((folder / use).read_text()) - sum(map(int, spare))
                rooms.append(int((folder / limit).read_text()) - used)
            except (OSError, ValueError):  # no such group, or a limit of "max"
                continue
    return max(0, min(rooms))
