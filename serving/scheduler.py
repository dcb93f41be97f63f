"""The scheduler: it chooses the tokens of each step.

This is continuous batching. A request joins the batch as soon as there is room, and leaves as soon as it is
done. There is no separate phase for prompts: each request simply has some tokens that are not computed yet.
That is many for a prompt, and one after that.

The oldest request always comes first, for tokens and for blocks. So it always gets on, and none starves.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from streamscope.common.switches import EngineSwitches
from streamscope.serving.blocks import BlockManager
from streamscope.serving.request import FinishReason, Request


class Chunk(NamedTuple):
    """The positions of one request that a step computes."""

    request: Request
    start: int
    end: int
    block_table: list[int]
    samples: bool  # it reaches the request's last token, so it gives a new one


@dataclass(eq=False)
class Batch:
    """What one step does."""

    chunks: list[Chunk] = field(default_factory=list)
    to_free: list[list[int]] = field(default_factory=list)  # block tables, once it has run


class Scheduler:
    """`schedule` gives a batch, and `update` takes its results. Another may be scheduled in between."""

    def __init__(self, switches: EngineSwitches, blocks: BlockManager) -> None:
        self.switches, self.blocks = switches, blocks
        self.waiting = deque[Request]()  # these two are in the order of arrival
        self.running: list[Request] = []
        self.queued = deque[Batch]()  # scheduled, and not yet known to have run

    # The policy: who gets in, who gets tokens, and who must leave

    def admit(self) -> None:
        is_static = self.switches.batching == "static"
        if is_static and self.running:
            return  # the old way: nobody joins until the whole batch is done
        while self.waiting and len(self.running) < self.switches.max_requests:
            request = self.waiting[0]
            if not is_static and self.blocks.is_prefix_coming(request, self.running):
                return  # in a step or two it can share that
            # Without a spare block for each running request, we would soon have to preempt this one.
            if not self.start(request, n_spare=len(self.running)):
                return

    def share_out(self, ready: list[Request]) -> Iterator[tuple[Request, int]]:
        """How many tokens each gets in this step."""
        budget = self.switches.step_tokens
        for request in ready:
            n_tokens = request.n_tokens - request.n_computed
            if budget > 0:  # a whole long prompt would keep the others from their next token
                yield request, min(n_tokens, budget) if self.switches.chunking else n_tokens
            budget -= n_tokens

    def victim(self) -> Request:
        """When the blocks have run out. The newest has done least work that would be lost."""
        return self.running[-1]

    # The bookkeeping

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running or self.queued)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def start(self, request: Request, n_spare: int = 0) -> bool:
        """Give a waiting request its blocks, if that leaves `n_spare` free."""
        if not self.blocks.allocate(request, n_spare):
            return False
        if not request.n_preemptions:
            request.n_cached = request.n_computed
        self.waiting.remove(request)
        self.running.append(request)
        return True

    def preempt(self, request: Request) -> None:
        """It gives up its blocks, and waits again. Its keys will be computed once more."""
        self._stop_running(request)
        request.n_computed, request.n_preemptions = 0, request.n_preemptions + 1
        self.waiting.appendleft(request)

    def schedule(self) -> Batch | None:
        """None if no request can go on until a queued step has run."""
        self.admit()
        with_room = list(filter(self._find_room, list(self.running)))
        batch = Batch()
        for request, n_tokens in self.share_out([each for each in with_room if each.block_table]):
            start, end = request.n_computed, request.n_computed + n_tokens
            batch.chunks.append(Chunk(request, start, end, request.block_table, end == request.n_tokens))
        if not batch.chunks:
            return None

        self.queued.append(batch)
        for request, start, end, _, samples in batch.chunks:
            request.n_computed = end
            request.n_on_device += samples
            self.blocks.publish(request, start)
            # We need not see a token to know that it is the last, so its seat is free a step earlier.
            if len(request.answer) + request.n_on_device == request.max_tokens:
                self._stop_running(request)
        return batch

    def update(self, batch: Batch, tokens: list[int]) -> list[Request]:
        """The batch has run, and these were sampled. Gives the requests that got one."""
        self.queued.remove(batch)
        for block_table in batch.to_free:
            self.blocks.free(block_table)
        requests, advanced = [chunk.request for chunk in batch.chunks if chunk.samples], []
        for request, token in zip(requests, tokens, strict=True):
            request.n_on_device -= 1
            if request.finish_reason:
                continue  # this step was queued before we knew that it had ended
            advanced.append(request)
            if token < 0:  # its logits were not finite
                self.finish(request, "error")
                continue
            if token in request.stop_ids:
                self.finish(request, "stop")
            elif len(request.answer) + 1 == request.max_tokens:
                self.finish(request, "length")
            request.answer.append(token)
        return advanced

    def finish(self, request: Request, reason: FinishReason) -> None:
        request.finish_reason = reason
        if request.block_table:
            self._stop_running(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def _find_room(self, request: Request) -> bool:
        """For its newest token."""
        while request.block_table and not self.blocks.grow(request):
            if any(batch.to_free for batch in self.queued):
                return False  # blocks are about to come back
            self.preempt(self.victim())
        return bool(request.block_table)  # it may have been the victim itself

    def _stop_running(self, request: Request) -> None:
        self.running.remove(request)
        block_table, request.block_table = request.block_table, []
        if self.queued:  # a queued step may still use these blocks
            self.queued[-1].to_free.append(block_table)
        else:
            self.blocks.free(block_table)


def make_scheduler(switches: EngineSwitches) -> Scheduler:
    """The course's project puts a function of your own in the place of this one."""
    return Scheduler(switches, BlockManager(switches.n_blocks, switches.block_size, switches.prefix_cache))
