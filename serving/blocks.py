"""The block manager: it decides which part of the KV cache each request uses.

Nobody knows how long an answer will be, so a run of cells for each request would be mostly empty. The cache
is therefore cut into small blocks, and a request takes one more whenever it needs to. Its block table lists
them, as a page table lists a process's pages.

A full block never changes again. So requests that begin with the same tokens can share it, and it is worth
keeping after they have gone. That is the prefix cache.
"""

from array import array
from collections import OrderedDict
from hashlib import sha256

from streamscope.serving.request import Request


class BlockManager:
    """Each block is in use, or cached, or empty. A cached one is free too, but we take it last."""

    def __init__(self, n_blocks: int, block_size: int, prefix_cache: bool = True) -> None:
        self.block_size, self._has_prefix_cache = block_size, prefix_cache
        self.ref_counts = [0] * n_blocks  # how many block tables name each block
        self.empty = list(reversed(range(n_blocks)))
        self.cached = OrderedDict[int, None]()  # the least recently used comes first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_of_block: dict[int, bytes] = {}

    @property
    def n_free(self) -> int:
        return len(self.empty) + len(self.cached)

    def n_blocks_for(self, n_tokens: int) -> int:
        return -(-n_tokens // self.block_size)

    def allocate(self, request: Request, n_spare: int = 0) -> bool:
        """Give a new request blocks for all its tokens, if that leaves `n_spare` free."""
        shared = self.cached_prefix(request)
        n_new = self.n_blocks_for(request.n_tokens) - len(shared)
        if n_new + sum(block in self.cached for block in shared) + n_spare > self.n_free:
            return False
        for block in shared:
            self.cached.pop(block, None)
            self.ref_counts[block] += 1
        new = sorted(self._take() for _ in range(n_new))  # memory is fastest in order
        request.block_table = shared + new
        request.n_computed = len(shared) * self.block_size
        return True

    def grow(self, request: Request) -> bool:
        """Make room for a running request's newest token. False if that needs a block, and none is free."""
        if len(request.block_table) < self.n_blocks_for(request.n_tokens):
            if not self.n_free:
                return False
            request.block_table.append(self._take())
        return True

    def free(self, block_table: list[int]) -> None:
        # From the end, so that the end is evicted first. A block is useless without those before it.
        for block in reversed(block_table):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] == 0 and block in self._hash_of_block:
                self.cached[block] = None
            elif self.ref_counts[block] == 0:
                self.empty.append(block)

    def _take(self) -> int:
        if self.empty:
            block = self.empty.pop()
        else:  # evict the least recently used
            block, _ = self.cached.popitem(last=False)
            del self._block_by_hash[self._hash_of_block.pop(block)]
        self.ref_counts[block] = 1
        return block

    # The prefix cache

    def publish(self, request: Request, start: int) -> None:
        """Let later requests find the blocks that this one has filled, from position `start` on."""
        hashes = self._hashes(request)
        # The block before `start` is tried again, since its last token may have been on the device.
        for i in range(max(0, start - 1) // self.block_size, request.n_computed // self.block_size):
            if i < len(hashes) and hashes[i] not in self._block_by_hash:
                self._block_by_hash[hashes[i]] = request.block_table[i]
                self._hash_of_block[request.block_table[i]] = hashes[i]

    def is_prefix_coming(self, request: Request, running: list[Request]) -> bool:
        """Whether another is about to compute the first block that a new request would have to."""
        i = len(self.cached_prefix(request))
        wanted, end = request.block_hashes[i : i + 1], (i + 1) * self.block_size
        behind = (each for each in running if each.n_computed < end < request.n_tokens)
        return bool(wanted) and any(each.block_hashes[i : i + 1] == wanted for each in behind)

    def cached_prefix(self, request: Request) -> list[int]:
        """The last token is always computed again, for its logits. So a shared block is never written."""
        blocks = []
        for each in self._hashes(request)[: (request.n_tokens - 1) // self.block_size]:
            if each not in self._block_by_hash:
                break
            blocks.append(self._block_by_hash[each])
        return blocks

    def _hashes(self, request: Request) -> list[bytes]:
        """One for each full block. Keys depend on all earlier tokens, so each hash takes in the one before.

        Python's own `hash` would not do: two texts with the same hash would get each other's keys.
        """
        hashes, size = request.block_hashes, self.block_size
        for i in range(len(hashes), request.n_known // size if self._has_prefix_cache else 0):
            tokens = array("i", request.tokens(i * size, (i + 1) * size))
            hashes.append(sha256((hashes[-1] if hashes else b"") + tokens.tobytes()).digest())
        return hashes
