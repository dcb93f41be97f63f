"""The table of last uses, and the bytes that indices name, against doing it element by element."""

import numpy as np
import pytest
import torch

from streamscope.emulator import indexing, last_uses
from streamscope.emulator.last_uses import LastUses, Use
from streamscope.emulator.regions import view_of


@pytest.mark.parametrize("most_numbers", [1 << 20, 100], ids=["whole", "forgetting"])
def test_the_last_use_is_right_or_is_said_to_be_forgotten(monkeypatch, most_numbers):
    monkeypatch.setattr(last_uses, "_MOST_NUMBERS", most_numbers)
    chance, table, uses = np.random.default_rng(0), np.zeros(5000, int), LastUses((0, 0))

    def draw():
        start, rows, columns, step = chance.integers([0, 1, 1, 1], [4000, 9, 9, 99]).tolist()
        return view_of(start, (rows, columns), (step, 1), 1), np.add.outer(
            np.arange(rows) * step, np.arange(columns)
        ) + start

    for number in range(1, 2000):
        region, elements = draw()
        uses.add(region, Use(number, 10 * number), 0)
        table[elements] = number
        if number > 600:
            region, elements = draw()
            found, last = uses.last_in(region.runs()), table[elements].max()
            assert found == (last, 10 * last) or found.number < last <= uses.forgotten
            assert len(uses._maps) <= 12 and sum(len(each.edges) for each in uses._maps) < 8 * most_numbers
    assert bool(uses.forgotten) == (most_numbers == 100)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("index", [[None, torch.tensor([-1, 0]), torch.tensor([[1], [2]])]]),
        ("index", [[torch.arange(24).view(6, 4) % 5 == 0]]),
        ("index_select", [-1, torch.tensor([2, 0], dtype=torch.int32)]),
        ("gather", [1, torch.tensor([[[3, 0]], [[1, 1]]])]),
        ("take", [torch.tensor([-2, 17])]),
    ],
)
def test_indices_name_the_elements_that_torch_reads(name, arguments):
    table = torch.arange(200).view(4, 10, 5).transpose(0, 1)[2:8, :, 1:4]
    as_indices = indexing._AS_INDICES[f"aten::{name}"][0]
    layout = table.shape, table.stride(), table.storage_offset(), 8
    starts, ends = indexing._runs(lambda: as_indices(table.shape, *arguments), *layout)
    named = {each // 8 for start, end in zip(starts, ends, strict=True) for each in range(start, end)}
    assert named == set(getattr(torch.ops.aten, name)(table, *arguments).flatten().tolist())
