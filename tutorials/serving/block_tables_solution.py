"""Solution: a block manager that shares prefixes."""


class BlockTables:
    """The blocks are numbered from 0. A table lists one sequence's blocks, in the order of its tokens."""

    def __init__(self, n_blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.free_blocks = list(range(n_blocks))
        self.ref_counts = [0] * n_blocks
        self.block_of: dict[tuple[int, ...] | None, int] = {}  # by all the tokens up to the block's end
        self.prefix_of: dict[int, tuple[int, ...]] = {}

    def allocate(self, tokens: list[int]) -> list[int] | None:
        """A table for this prompt. If too few blocks are free, give None and change nothing."""
        ends = range(self.block_size, len(tokens) + self.block_size, self.block_size)
        prefixes = [tuple(tokens[:end]) if end <= len(tokens) else None for end in ends]
        if sum(prefix not in self.block_of for prefix in prefixes) > len(self.free_blocks):
            return None
        table = []
        for prefix in prefixes:
            block = self.block_of[prefix] if prefix in self.block_of else self.free_blocks.pop()
            self.ref_counts[block] += 1
            if prefix:
                self.block_of[prefix], self.prefix_of[block] = block, prefix
            table.append(block)
        return table

    def append(self, table: list[int], length: int) -> bool:
        """Make room for one more token, after `length`. Give False if it needs a block, and none is free."""
        if length % self.block_size == 0:
            if not self.free_blocks:
                return False
            table.append(self.free_blocks.pop())
            self.ref_counts[table[-1]] += 1
        return True

    def free(self, table: list[int]) -> None:
        """Its sequence has ended."""
        for block in table:
            self.ref_counts[block] -= 1
            if self.ref_counts[block] == 0:
                self.free_blocks.append(block)
                if block in self.prefix_of:
                    del self.block_of[self.prefix_of.pop(block)]


if __name__ == "__main__":
    tables = BlockTables(n_blocks=8, block_size=2)
    print(tables.allocate([1, 2, 3]), tables.allocate([1, 2, 4]))
