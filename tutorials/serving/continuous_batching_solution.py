"""Solution: a scheduler's step."""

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
    while waiting and len(running) < max_requests:
        running.append(waiting.popleft())
    batch, budget = [], step_tokens
    for request in running:
        if n_tokens := min(request.n_left, budget):
            batch.append((request, n_tokens))
            budget -= n_tokens
    return batch


if __name__ == "__main__":
    print(schedule_step([Request("A", 1)], deque([Request("B", 30), Request("C", 5)]), 4, 16))
