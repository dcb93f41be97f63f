"""Paged attention. The page of the same name explains what this prints."""

from statistics import median
from time import perf_counter_ns

import torch

from streamscope.common.switches import EngineSwitches
from streamscope.kernels.paged_attention import paged_chunk_attention
from streamscope.kernels.paged_cache import PagedLayer, Paging
from streamscope.runtime.launch import Label, Launch
from streamscope.tutorials.catalog import find_lesson
from streamscope.tutorials.checker.substitution import with_learners_kernels
from streamscope.tutorials.conclusions import Claims, conclude
from streamscope.tutorials.lab import Lab, Result, table
from streamscope.tutorials.script import run_lesson

SEQUENCES, LENGTH, HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE = 16, 4096, 9, 3, 64, 16


def attention(
    lab: Lab, q: torch.Tensor, cache: torch.Tensor, tables: torch.Tensor
) -> tuple[Launch, torch.Tensor]:
    """The same keys and values, with block i moved to the place `tables[i]`."""
    upload, moved = lab.device.upload, torch.empty_like(cache)
    moved[:, :, tables] = cache
    starts = torch.arange(SEQUENCES + 1)
    numbers = [starts, starts, starts, torch.full([SEQUENCES], LENGTH), starts * LENGTH // BLOCK_SIZE, tables]
    keys, values = map(upload, moved.flatten(2, 3))
    layer = PagedLayer(keys, values, BLOCK_SIZE, Paging(*(upload(each, torch.int32) for each in numbers)))
    out = upload(torch.zeros_like(q))
    return paged_chunk_attention(Label("attention"), out, upload(q), layer, SEQUENCES, lab.model.tiles), out


def main() -> None:
    lab, n_blocks = Lab(__doc__), SEQUENCES * LENGTH // BLOCK_SIZE
    print(f"1. One token for each of {SEQUENCES} sequences, each with {LENGTH:,} keys\n")
    q = torch.randn(SEQUENCES, HEADS, HEAD_DIM).to(lab.model.dtype)
    cache = torch.randn(2, KV_HEADS, n_blocks, BLOCK_SIZE, HEAD_DIM).to(lab.model.dtype)
    orders = {"in order": torch.arange(n_blocks), "scattered": torch.randperm(n_blocks)}
    launches, outs = zip(*(attention(lab, q, cache, each) for each in orders.values()), strict=True)
    kernels, stream = lab.device.bind_all(launches), lab.device.stream()
    times: list[list[int]] = [[], []]
    for turn in range(30):
        begin = perf_counter_ns()
        stream.enqueue(kernels[turn % 2])
        stream.synchronize()
        times[turn % 2].append(perf_counter_ns() - begin)
    in_order, scattered = (median(each) for each in times)
    table(("the blocks lie", "attention takes"), *zip(orders, [in_order, scattered], strict=True))

    print("2. The server, with the exercise's solution and with our own kernels\n")
    solution = str(find_lesson("paged_attention").file("_solution.py"))
    results = [
        lab.serve("trickle", with_learners_kernels(lab.model, [solution], EngineSwitches())),
        lab.serve("trickle"),
    ]
    rows = [
        (name, each.served.between_tokens_ns or 0)
        for name, each in zip(["the solution", "ours"], results, strict=True)
    ]
    table(("attention", "between two tokens"), *rows)
    of_the_kernel = {
        "The result is the same to the bit, wherever the blocks lie.": torch.equal(
            outs[0].cpu(), outs[1].cpu()
        ),
        "Scattered blocks take less than twice as long.": scattered < 2 * in_order,
    }
    conclude(of_the_kernel | claims(*results))


def claims(yours: Result, ours: Result) -> Claims:
    has_it = [any(op.info.is_learners for op in each.recording.ops_enqueued()) for each in (yours, ours)]
    return {"The solution's kernel runs in the server.": has_it == [True, False]}


if __name__ == "__main__":
    run_lesson(main)
