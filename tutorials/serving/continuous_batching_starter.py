"""Exercise: a scheduler's step.

Let requests in as soon as there is a place, the oldest first. Then share the step's tokens out, the oldest
first. A prompt that is too long for what is left gets a chunk.

`streamscope check` on this file grades it. It may have any name.
"""

from collections import deque
from dataclasses import dataclass


@dataclass(eq=False)
class Request:
    name: str
    n_left: int  # tokens that are not computed yet: the rest of its prompt, and after that always 1


def schedule_step(
    running: list[Request],  # the oldest first. The engine takes out those that have ended
    waiting: deque[Request],  # the oldest first. Move requests from here to `running`
    max_requests: int,  # the most that may be running
    step_tokens: int,  # the most tokens in the batch
) -> list[tuple[Request, int]]:  # the batch: each request with its number of tokens
    if not running:  # TODO: this is static batching
        while waiting and len(running) < max_requests:
            running.append(waiting.popleft())
    return [(request, request.n_left) for request in running]  # TODO: this has no budget


if __name__ == "__main__":
    print(schedule_step([Request("A", 1)], deque([Request("B", 30), Request("C", 5)]), 4, 16))
