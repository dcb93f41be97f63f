"""Project: a scheduler and a block manager of your own.

These two are right, and slow. `streamscope check` on this file tests and scores them, and
`streamscope serve --scheduler` puts them into the real engine. The file may have any name.
"""

from collections.abc import Iterator

from streamscope.common.switches import EngineSwitches
from streamscope.serving.blocks import BlockManager
from streamscope.serving.request import Request
from streamscope.serving.scheduler import Scheduler


class MyBlocks(BlockManager):
    """It inherits `block_size`, `ref_counts`, the list `empty`, and `n_blocks_for(n_tokens)`.

    The screen draws the blocks in the dictionary `cached` as cached, and `n_free` counts them as free.
    """

    def allocate(self, request: Request, n_spare: int = 0) -> bool:
        """Give a table for its `n_tokens`, if that leaves `n_spare` blocks free. Or change nothing."""
        n_needed = self.n_blocks_for(request.n_tokens + request.max_tokens - len(request.answer) - 1)
        if n_needed + n_spare > self.n_free:  # TODO: most of these are not needed for a long time
            return False
        request.block_table = [self.empty.pop() for _ in range(n_needed)]
        request.n_computed = 0  # TODO: tokens in shared blocks count as computed. The last token never does
        for block in request.block_table:
            self.ref_counts[block] += 1
        return True

    def grow(self, request: Request) -> bool:
        """Make its table long enough for its `n_tokens`. False makes the scheduler preempt a request."""
        return True

    def publish(self, request: Request, start: int) -> None:
        """A step is queued that computes it from `start` to `n_computed`. Later steps may share that."""

    def free(self, block_table: list[int]) -> None:
        """It is called once no queued step uses this table any more."""
        for block in block_table:
            self.ref_counts[block] -= 1
            self.empty.append(block)


class MyScheduler(Scheduler):
    """It inherits `waiting`, `running`, `switches`, `blocks`, `start(request)` and `preempt(request)`."""

    def admit(self) -> None:
        """Before each step. `start` moves a waiting request to `running`, if it can get blocks."""
        if self.running:  # TODO: this is static batching
            return
        while self.waiting and len(self.running) < self.switches.max_requests:
            if not self.start(self.waiting[0]):
                return

    def share_out(self, ready: list[Request]) -> Iterator[tuple[Request, int]]:
        """Which of the running requests are in this step, each with its number of tokens."""
        budget = self.switches.step_tokens
        for request in ready:
            if n_tokens := min(request.n_tokens - request.n_computed, budget):
                yield request, n_tokens
                budget -= n_tokens

    def victim(self) -> Request:
        """The running request that is preempted when the blocks have run out."""
        return self.running[-1]


def make_scheduler(switches: EngineSwitches) -> Scheduler:
    return MyScheduler(switches, MyBlocks(switches.n_blocks, switches.block_size))
