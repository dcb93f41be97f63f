"""The sampler as kernels, against the one on the host."""

from collections import Counter

import pytest
import torch

from streamscope.kernels.argmax import argmax
from streamscope.kernels.draw import draw, weigh
from streamscope.kernels.tiles import TILES
from streamscope.runtime.launch import Label
from support.devices import GPU, GPU_TILES, download, full, on, poisoned, run
from support.operations import cutting_off

LABEL = Label("test")
SIZES = [1, 301, 9001]

pytestmark = on("cpu", "cpu-checked", full(GPU_TILES), "interpreter", GPU)


def random_logits(size):
    """Rounded, so that there are many ties, and zeros of both signs."""
    return (torch.randn(size, generator=torch.Generator().manual_seed(size)) * 8).round() / 4


def best_of(device, logits):
    token = device.upload(torch.tensor([-7], dtype=torch.int32))
    run(device, argmax(LABEL, token, device.upload(logits[None]), TILES[device.kind]))
    return token


@pytest.mark.parametrize("size", SIZES)
def test_argmax_takes_the_lowest_id_among_ties(device, size):
    for logits in (random_logits(size).clamp(max=2), random_logits(size) - 99, torch.arange(float(size))):
        assert download(device, best_of(device, logits)).item() == logits.numpy().argmax()


def test_argmax_reports_logits_that_are_not_finite(device):
    for logits in ([1, torch.nan, 2], [1, torch.inf], [-torch.inf] * 3):
        assert download(device, best_of(device, torch.tensor(logits))).item() == -1


@pytest.mark.parametrize("temperature", [0.7, 1e-30])
def test_weights_are_the_softmax_but_for_a_factor(device, temperature):
    logits, weights = random_logits(1301) + 500, poisoned(device, (1, 1301), torch.float32)
    temperatures = device.upload(torch.tensor([temperature]))
    run(
        device,
        weigh(
            LABEL,
            weights,
            device.upload(logits[None]),
            best_of(device, logits),
            temperatures,
            TILES[device.kind],
        ),
    )
    expected = ((logits - logits.max()).double() / temperature).exp()
    torch.testing.assert_close(download(device, weights)[0].double(), expected, rtol=4e-6, atol=1e-30)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("limit", "by_weight"), [(1, False), (40, False), (1e-30, True), (0.3, True), (0.93, True)]
)
def test_cutoff_keeps_what_sorting_would(device, size, limit, by_weight):
    logits = random_logits(size)
    before = (logits - logits.max()).exp()
    weights = device.upload(before)
    run(device, *cutting_off(device, weights, device.upload(logits), limit, by_weight=by_weight))
    order = (-logits).argsort(stable=True)
    shares = before[order].double().cumsum(0) / before.double().sum()
    expected = before.clone()
    expected[order[int((shares < limit).sum()) + 1 if by_weight else limit :]] = 0
    assert torch.equal(download(device, weights), expected)


@pytest.mark.parametrize("value", [0.0, -3e38, -torch.inf])
def test_cutoff_takes_equal_logits_by_their_ids_across_programs(device, value):
    logits, weights = torch.full((9001,), value), device.upload(torch.ones(9001))
    logits[9000] = 1
    launches = cutting_off(device, weights, device.upload(logits), 4200, by_weight=False)
    run(device, *launches)
    assert download(device, weights).nonzero()[:, 0].tolist() == [*range(4199), 9000]
    assert min(launch.grid[0] for launch in launches) > 1


def test_draws_follow_the_weights_and_never_take_a_zero(device):
    chosen, n_draws = {3: 1.0, 255: 0.5, 256: 2.0, 4500: 1.5}, 300 if device.kind == "interpreter" else 4000
    weights = torch.zeros(4600)
    weights[list(chosen)] = torch.tensor(list(chosen.values()))
    tokens, seeds, draws = (
        device.upload(each, torch.int32)
        for each in (torch.zeros(n_draws), torch.full((n_draws,), 9), torch.arange(n_draws))
    )
    weights, temperatures = device.upload(weights.expand(n_draws, -1)), device.upload(torch.ones(n_draws))
    run(device, draw(LABEL, tokens, weights, temperatures, seeds, draws, TILES[device.kind]))
    counts = Counter(download(device, tokens).tolist())
    assert counts.keys() == chosen.keys()
    for token, weight in chosen.items():
        assert counts[token] / n_draws == pytest.approx(weight / 5, abs=2 / n_draws**0.5)  # four sigma
