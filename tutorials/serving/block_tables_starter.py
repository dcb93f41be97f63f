"""Exercise: a block manager that shares prefixes.

If a full block of a prompt, and all before it, is the same as in the prompt of a sequence that has not ended,
both tables must name one block. A block is free again when no table names it.

`streamscope check` on this file grades it. It may have any name.
"""


class BlockTables:
    """The blocks are numbered from 0. A table lists one sequence's blocks, in the order of its tokens."""

    def __init__(self, n_blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.free_blocks = list(range(n_blocks))

    def allocate(self, tokens: list[int]) -> list[int] | None:
        """A table for this prompt. If too few blocks are free, give None and change nothing."""
        n_needed = (len(tokens) + self.block_size - 1) // self.block_size
        if n_needed > len(self.free_blocks):
            return None
        return [self.free_blocks.pop() for _ in range(n_needed)]  # TODO: share what can be shared

    def append(self, table: list[int], length: int) -> bool:
        """Make room in `table` for a token after `length`. False if that needs a block, and none is free."""
        return True  # TODO: a full last block has no room

    def free(self, table: list[int]) -> None:
        """Its sequence has ended."""
        self.free_blocks += table  # TODO: not those that another table still names


if __name__ == "__main__":
    tables = BlockTables(n_blocks=8, block_size=2)
    print(tables.allocate([1, 2, 3]), tables.allocate([1, 2, 4]))
