"""A batch as the kernels see it: flat lists of numbers, which go to the device in one copy.

Take a request with 3 new tokens after 15, in blocks 7 and 2, and one with 1 after 5, in block 4:

    positions     15  16  17   5        query_starts  0  3  4
    slot_mapping 127  32  33  69        lengths      18  6
    block_tables   7   2   4            table_starts  0  2
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from streamscope.kernels.paged_cache import NO_SLOT, Paging
from streamscope.llama.batch_sampler import Settings
from streamscope.serving.request import Request
from streamscope.serving.scheduler import Batch


class Inputs(NamedTuple):
    """Views of one buffer. Those for each request come first, so they stay in place whatever the tokens."""

    output_rows: torch.Tensor  # which of the tokens are followed by a new one: [requests]
    settings: Settings  # for each of those
    tokens: torch.Tensor  # their ids. -1 - i stands for the last step's sampled token i: [tokens]
    paging: Paging

    @staticmethod
    def sizes(n_requests: int, n_tokens: int) -> list[int]:
        """Each is a multiple of 16 bytes, or Triton would compile a kernel again for each alignment."""
        return [n + -n % 4 for n in [n_requests + 1] * 9 + [n_tokens] * 3]

    @classmethod
    def of(cls, packed: torch.Tensor, n_requests: int, n_tokens: int) -> "Inputs":
        sizes = cls.sizes(n_requests, n_tokens)
        *parts, block_tables = packed.split([*sizes, len(packed) - sum(sizes)])
        output_rows, temperatures, top_ks, top_ps, seeds, draws = parts[:6]
        query_starts, lengths, table_starts = parts[6:9]
        tokens, positions, slot_mapping = (each[:n_tokens] for each in parts[9:])
        floats = (each.view(torch.float32) for each in (temperatures, top_ks, top_ps))
        paging = Paging(positions, slot_mapping, query_starts, lengths, table_starts, block_tables)
        return cls(output_rows, Settings._make([*floats, seeds, draws]), tokens, paging)

    def fill(self, batch: Batch, last_rows: dict[Request, int], block_size: int) -> int:
        """On the host. `last_rows` says where the last step put its tokens. Gives the tables' length."""
        tokens, positions, slot_mapping, block_tables, table_starts = (list[int]() for _ in range(5))
        for request, start, end, table, _ in batch.chunks:
            tokens += request.tokens(start, end)
            if end > request.n_known:
                tokens.append(-1 - last_rows[request])
            positions += range(start, end)
            slot_mapping += [table[p // block_size] * block_size + p % block_size for p in range(start, end)]
            table_starts.append(len(block_tables))
            block_tables += table
        query_starts = [0, *accumulate(chunk.end - chunk.start for chunk in batch.chunks)]

        # A graph has a fixed size, so the rest is padding. It stores nothing, and reads only one key.
        _fill(self.tokens, tokens)
        _fill(self.paging.positions, positions)
        _fill(self.paging.slot_mapping, slot_mapping, NO_SLOT.value)
        _fill(self.paging.query_starts, query_starts, len(tokens))
        _fill(self.paging.lengths, [chunk.end for chunk in batch.chunks], 1)
        _fill(self.paging.table_starts, table_starts)
        _fill(self.paging.block_tables[: len(block_tables)], block_tables)

        sampling = [(i, chunk) for i, chunk in enumerate(batch.chunks) if chunk.samples]
        _fill(self.output_rows, [query_starts[i + 1] - 1 for i, _ in sampling])
        # A draw depends on the seed and the position alone, so the rest of the batch cannot change it.
        rows = [(*chunk.request.sampling, chunk.end) for _, chunk in sampling]
        for i, column in enumerate(self.settings):
            _fill(column, [row[i] for row in rows])
        return len(block_tables)


def _fill(part: torch.Tensor, values: list[int] | list[float], padding: int = 0) -> None:
    array: np.ndarray = part.numpy()
    array[: len(values)], array[len(values) :] = values, padding
