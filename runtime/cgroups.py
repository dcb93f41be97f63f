"""A container limits its memory and its CPU time through control groups, which are folders of files."""

from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def own_groups(membership: Path) -> set[Path]:
    """The groups that this process is in, and all above them: the limits of each apply."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in lines}
    return {each for group in groups for each in (group, *group.parents)}
