"""Random programs of launches, copies, events and waits over several streams, against a sequential model.

Each program has only the waits that its data needs. If a device honours them and runs each stream in order,
the result is that of doing everything one after the other, as it was enqueued.
"""

import random

import pytest
import torch

from streamscope.kernels.add import add
from streamscope.kernels.tiles import TILES
from streamscope.runtime.launch import Label
from support.devices import ASYNCHRONOUS, download, on, seeded_doubles
from support.recordings import recorded

SIZE, N_CELLS, N_STREAMS, N_ACTIONS = 20_000, 5, 3, 120


class Program:
    def __init__(self, device, seed, keeps_order=True):
        self.device, self.chance, self.keeps_order = device, random.Random(seed), keeps_order
        self.streams = [device.stream(f"stream {i}") for i in range(N_STREAMS)]
        self.model = [torch.full((SIZE,), float(i + 1)) for i in range(N_CELLS)]
        self.cells = [device.upload(values) for values in self.model]
        self.written = [[] for _ in self.cells]  # events after each cell's last write, and its reads since
        self.read = [[] for _ in self.cells]
        self.downloads = []

    def adding(self, to, source):
        return self.device.bind(
            add(Label("add"), self.cells[to], self.cells[source], TILES[self.device.kind])
        )

    def act(self):
        chance, stream = self.chance, self.chance.choice(self.streams)
        to, source = chance.sample(range(N_CELLS), 2)
        action = chance.choice(["launch", "graph", "copy", "upload", "download"])
        reads = [] if action == "upload" else [source]
        writes = [] if action == "download" else [to]
        hazards = [event for cell in reads + writes for event in self.written[cell]]
        for event in hazards + [event for cell in writes for event in self.read[cell]]:
            if event.stream is not stream and self.keeps_order:
                event.synchronize() if chance.random() < 0.1 else stream.wait_event(event)

        host = self.device.host_buffer((SIZE,), torch.float32, pinned=chance.random() < 0.9)
        if action == "launch":
            stream.enqueue(self.adding(to, source))
            self.model[to] = self.model[to] + self.model[source]
        elif action == "graph":
            stream.replay(self.device.capture([self.adding(to, source), self.adding(to, to)]))
            self.model[to] = 2 * (self.model[to] + self.model[source])
        elif action == "copy":
            stream.copy("cell", self.cells[to], self.cells[source])
            self.model[to] = self.model[source]
        elif action == "upload":
            self.model[to] = host.tensor.fill_(chance.randrange(1000))
            stream.copy("cell", self.cells[to], host)
        else:
            stream.copy("cell", host, self.cells[source])
            self.downloads.append((host, self.model[source]))

        event = stream.record()
        for cell in reads:
            self.read[cell].append(event)
        for cell in writes:
            self.written[cell], self.read[cell] = [event], []

    def agrees_with_the_model(self):
        for _ in range(N_ACTIONS):
            self.act()
        self.streams[0].synchronize(*self.streams[1:])
        finals = [(download(self.device, cell), self.model[i]) for i, cell in enumerate(self.cells)]
        pairs = finals + [(host.tensor, expected) for host, expected in self.downloads]
        return all(torch.equal(*pair) for pair in pairs)


@on("interpreter", *ASYNCHRONOUS, *seeded_doubles(1, 6))
@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_agrees_with_the_sequential_model(device, seed):
    with recorded(device) as recording:
        assert Program(device, seed).agrees_with_the_model()
    assert len(recording.dependencies) > N_ACTIONS / 2


@on("cuda-double")
def test_without_its_waits_it_would_not(device):
    assert not Program(device, 0, keeps_order=False).agrees_with_the_model()
