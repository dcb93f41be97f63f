"""The few buffers and the one kernel that the tests of streams are made of."""

import torch

from streamscope.kernels.add import add
from streamscope.kernels.cutoff import Search, cutoff
from streamscope.kernels.tiles import TILES
from streamscope.runtime.launch import Label

SIZE = 3000


def filled(device, value):
    return device.upload(torch.full((SIZE,), float(value)))


def buffer(device, value=0, pinned=True):
    host = device.host_buffer((SIZE,), torch.float32, pinned=pinned)
    host.tensor.fill_(value)
    return host


def adding(device, x, delta, name="add"):
    """Warmed up on other memory: on a GPU a kernel's first launch may wait for every stream."""
    tiles = TILES[device.kind]
    device.warm_up([device.bind(add(Label(name), filled(device, 0), filled(device, 0), tiles))])
    return device.bind(add(Label(name), x, delta, tiles))


def value_of(host):
    (value,) = host.tensor.unique().tolist()
    return value


def cutting_off(device, weights, logits, limit, *, by_weight):
    """The launches of top-k or top-p, with memory for the search that holds anything at first."""
    tiles = TILES[device.kind]
    layout = Search.layout(1, logits.numel(), tiles)
    search = Search(*(device.upload(torch.full(shape, 77), dtype) for shape, dtype in layout))
    limits = device.upload(torch.tensor([float(limit)]))
    return cutoff(Label("cutoff"), weights, logits.view(1, -1), search, limits, tiles, by_weight=by_weight)
