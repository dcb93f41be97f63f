"""A batch of tokens: checked on the host, cut into micro-batches, and packed for the device."""

import operator
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

HEADER_SIZE = 5  # the single numbers at the start of `Inputs`


class TokenOnDevice(list[int]):
    """A batch of the token that the device sampled last. The host has not seen it, so its id here is 0."""


class Inputs(NamedTuple):
    """A packed micro-batch, seen from the device. All int32, and all filled by a single copy."""

    position: torch.Tensor  # of its first token: [1]
    first_cell: torch.Tensor  # where its sequence starts in the KV cache: [1]
    rows_before: torch.Tensor  # tokens in the batch's earlier micro-batches: [1]
    batch_size: torch.Tensor  # tokens in the whole batch: [1]
    draw: torch.Tensor  # where a sampler on the device is in its random numbers: [1]
    tokens: torch.Tensor  # their ids: [tokens]
    output_rows: torch.Tensor  # which of the tokens are outputs: [outputs]

    @classmethod
    def unpack(cls, packed: torch.Tensor, n_tokens: int, n_outputs: int) -> "Inputs":
        sizes = [1] * HEADER_SIZE + [n_tokens, n_outputs]
        return cls(*packed[: sum(sizes)].split(sizes))


class MicroBatch(NamedTuple):
    """The part of a batch that goes through the model at once. Only a long prompt has several."""

    position: int  # of its first token
    n_tokens: int
    n_outputs: int
    packed: list[int]  # in the order of `Inputs`
    outputs_before: int  # in the batch's earlier micro-batches
    is_last: bool
    is_on_device: bool


@dataclass(frozen=True)
class Batch:
    """The arguments of one `decode`."""

    tokens: list[int]
    output_indices: list[int]  # the indices of the tokens whose results are wanted
    seq_id: int
    position: int  # of its first token, in that sequence
    first_draw: int  # the random number for position 0 of that sequence
    is_on_device: bool  # its token is a `TokenOnDevice`

    def split(self, size: int, n_ctx: int) -> Iterator[MicroBatch]:
        first_cell = self.seq_id * n_ctx
        for start in range(0, len(self.tokens), size):
            tokens, position = self.tokens[start : start + size], self.position + start
            first = bisect_left(self.output_indices, start)
            last = bisect_left(self.output_indices, start + size)
            rows = [i - start for i in self.output_indices[first:last]]
            header = [position, first_cell, start, len(self.tokens), self.first_draw + position + len(tokens)]
            yield MicroBatch(
                position=position,
                n_tokens=len(tokens),
                n_outputs=len(rows),
                packed=header + tokens + rows,
                outputs_before=first,
                is_last=start + size >= len(self.tokens),
                is_on_device=self.is_on_device,
            )

    def output_row(self, i: int) -> int:
        """As in llama.cpp: i >= 0 is a token's index, and i < 0 counts back through the output rows."""
        if i < 0:
            if -i > (n_outputs := len(self.output_indices)):
                raise IndexError(f"{i} is out of range: the last batch has {n_outputs} output row(s)")
            return n_outputs + i
        if i >= len(self.tokens):
            raise IndexError(f"{i} is out of range: the last batch has {len(self.tokens)} token(s)")
        if i not in self.output_indices:
            raise IndexError(f"token {i} of the last batch was not an output: mark it in decode's `outputs`")
        return self.output_indices.index(i)


def check_batch(
    tokens: Any, outputs: Any, vocab_size: int, all_by_default: bool
) -> tuple[list[int], list[int]]:
    """The ids, and the indices of the outputs."""
    ids = whole_numbers(tokens, "tokens")
    if not ids:
        raise ValueError("the batch is empty: decode needs at least one token")
    check_ids(ids, vocab_size)
    if outputs is None:
        return ids, list(range(len(ids))) if all_by_default else [len(ids) - 1]
    flags = whole_numbers(outputs, "outputs")
    if len(flags) != len(ids) or not set(flags) <= {0, 1}:
        raise ValueError(f"outputs must be one bool for each of the {len(ids)} tokens")
    return ids, [i for i, flag in enumerate(flags) if flag]


def check_ids(ids: list[int], vocab_size: int) -> None:
    """A kernel would not notice an id past the embedding table."""
    if stray := [token for token in ids if not 0 <= token < vocab_size]:
        raise ValueError(f"token id {stray[0]} is out of range: the vocabulary has {vocab_size} tokens")


def whole_numbers(values: Any, name: str) -> list[int]:
    items: Iterable[Any] = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(items, bytes | Set):
        raise ValueError(f"{name} must be a sequence of whole numbers, not {type(items).__name__}")
    try:
        return [operator.index(item.item() if hasattr(item, "item") else item) for item in items]
    except TypeError as error:
        raise ValueError(f"{name} must be a flat sequence of whole numbers: {error}") from None
