"""In a trace that was merged from several processes, finds the process that each piece of work belongs to.

Each process numbers its calls for itself, so the numbers collide. And an event on a GPU does not name its
process: its "pid" is the GPU's number, with whatever the merging tool added.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

from streamscope.common.units import counted
from streamscope.profiles import remedies
from streamscope.profiles.events import Correlation, HostEvent, Profile, ProfileError

_MOST_REPEATED = 0.1  # of the launches. Fewer are damage, and not a second profile


class OnDevice(NamedTuple):
    """Where an event of a GPU is in the file."""

    position: int
    pid: str
    number: int  # its correlation, or 0


def find_owners(profile: Profile, events: list[OnDevice], extents: dict[int, list[int]]) -> list[int]:
    """The process of each event. `extents` has the positions of each process's first and last host event."""
    calls = [call for thread in profile.threads.values() for call in thread if call.kind == "api"]
    _forget_repeated_numbers(profile, calls)
    names = {process: profile.processes[process] for process in {call.process for call in calls}}
    if len(names) <= 1:
        return [next(iter(names), 0)] * len(events)
    owners = (
        _by_label(events, names)
        or _by_number(events, calls)
        or _by_position(events, calls, {process: extents[process] for process in names})
    )
    if not owners:
        raise ProfileError(remedies.MERGED)
    return owners


def _forget_repeated_numbers(profile: Profile, calls: list[HostEvent]) -> None:
    """Processes in different containers can have the same pid. Then one seems to use its numbers twice."""
    launches = [call for call in calls if call.correlation and "Launch" in call.name]
    times = {(call.correlation, call.name): call.begin for call in launches}
    repeated = {call.correlation for call in launches if times[call.correlation, call.name] != call.begin}
    if len(repeated) > _MOST_REPEATED * len(times):
        raise ProfileError(remedies.MERGED)
    if repeated:
        profile.notes.append(f"Several launches have the same number, {counted(len(repeated), 'time')}.")
        for call in launches:
            call.correlation = None if call.correlation in repeated else call.correlation


def _by_label(events: list[OnDevice], names: dict[int, str]) -> list[int] | None:
    """Where the GPU "[rank 1] 0" goes with the process "[rank 1] 4711", or where the two have one pid."""
    pids, owners = {event.pid for event in events}, {name: process for process, name in names.items()}
    if not pids <= owners.keys():
        labelled = defaultdict(set)
        for process, name in names.items():
            for label in _labels(name):
                labelled[label].add(process)
        for pid in pids:
            found = {process for label in _labels(pid) for process in labelled[label]}
            if len(found) != 1:
                return None
            owners[pid] = found.pop()
    return [owners[event.pid] for event in events]


def _labels(pid: str) -> list[tuple[str, str]]:
    """What stands before and after each number in it."""
    return [(pid[: number.start()], pid[number.end() :]) for number in re.finditer(r"\d+", pid[:200])]


def _by_number(events: list[OnDevice], calls: list[HostEvent]) -> list[int] | None:
    """Where the numbers do not collide. Work with no launch goes with most of the work on its GPU."""
    used, owners = {event.number for event in events}, dict[int, int]()
    for process, number in (call.correlation for call in calls if call.correlation):
        if number in used and owners.setdefault(number, process) != process:
            return None
    votes = Counter((event.pid, owners[event.number]) for event in events if event.number in owners)
    usual = dict(pair for pair, _ in reversed(votes.most_common()))
    return [owners.get(event.number, usual.get(event.pid, calls[0].process)) for event in events]


def _by_position(
    events: list[OnDevice], calls: list[HostEvent], extents: dict[int, list[int]]
) -> list[int] | None:
    """Where one process's events follow another's."""
    order = sorted(extents, key=extents.__getitem__)
    if any(extents[one][1] > extents[other][0] for one, other in pairwise(order)):
        return None
    firsts = [extents[process][0] for process in order]
    places = [max(0, bisect_right(firsts, event.position) - 1) for event in events]
    inside = {
        (i, event.pid)
        for i, event in zip(places, events, strict=True)
        if event.position < extents[order[i]][1]
    }
    # Work between two processes is the earlier one's, unless only the later one uses that GPU.
    owners = [
        order[i + ((i, event.pid) not in inside and (i + 1, event.pid) in inside)]
        for i, event in zip(places, events, strict=True)
    ]
    # If that is right, no launch has two kernels, and each process that launches has some.
    launches = {call.correlation for call in calls if call.correlation and "LaunchKernel" in call.name}
    joined: list[Correlation] = [
        pair for pair in zip(owners, (event.number for event in events), strict=True) if pair in launches
    ]
    is_right = len(joined) == len(set(joined)) and dict(joined).keys() == dict(launches).keys()
    return owners if is_right else None
