"""Gives each delay that the driver reports, such as a full queue, to the calls that it held up."""

import re
from collections import defaultdict
from operator import attrgetter

from streamscope.profiles.events import HostEvent, Overhead, Profile, ThreadId
from streamscope.tracing.records import LOADS_CODE

SLOW_NS = 100_000  # an ordinary call takes a tenth of this
FULL_QUEUE = "Command Buffer Full"
OF_INTEREST = re.compile(f"{FULL_QUEUE}|{LOADS_CODE.pattern}")


def overheads_by_call(profile: Profile) -> dict[HostEvent, list[Overhead]]:
    """A delay holds up one thread. If the file does not name it, it is that of the shortest call around."""
    if not profile.overheads:
        return {}
    later = [
        (call, thread)
        for thread, calls in profile.threads.items()
        for call in calls
        if call.kind == "api" and call.end - call.begin >= SLOW_NS
    ]
    later.sort(key=lambda each: -each[0].begin)
    begun: list[tuple[HostEvent, ThreadId]] = []
    found = defaultdict(list)
    for overhead in sorted(profile.overheads, key=attrgetter("begin")):
        while later and later[-1][0].begin <= overhead.begin:
            begun.append(later.pop())
        begun = [(call, thread) for call, thread in begun if call.end >= overhead.begin]
        if around := [(call, thread) for call, thread in begun if overhead.end <= call.end]:
            owner = overhead.thread or min(around, key=lambda each: each[0].end - each[0].begin)[1]
            for call in (call for call, thread in around if thread == owner):
                found[call].append(overhead._replace(thread=owner))
    return found
