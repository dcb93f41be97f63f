"""TorchScript sees where a tensor is, and waits before it reads one."""

import io

import torch
from checks import waits


def fresh():
    return torch.arange(4, device="cuda") * 2


@torch.jit.script
def as_list(x: torch.Tensor) -> list[int]:
    values: list[int] = (x + 1).tolist()
    return values


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", fresh())

    def forward(self, x: torch.Tensor) -> list[int]:
        return torch.jit.annotate(
            list[int], (x + self.offset + torch.ones(4, dtype=x.dtype, device=x.device)).tolist()
        )


@torch.jit.script
def fusable(x: torch.Tensor) -> torch.Tensor:
    return (x * 2 + 1).relu() * x


@torch.jit.script
def places(x: torch.Tensor, scale: int = 2) -> list[bool]:
    host = x.cpu() * scale
    moved = [x, host, host.cuda(), host.to(x.device), x.to("cpu", torch.half), host.type_as(x), x.to(host)]
    return [each.is_cuda for each in moved] + [x.device.type == "cuda", torch.zeros(1).is_cuda]


@torch.jit.script
def on_host(x: torch.Tensor) -> torch.Tensor:
    return torch.ones(x.shape)


def saved_module(device="cpu"):
    torch.jit.save(torch.jit.script(Scripted()), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()), map_location=device).offset


expected = [
    (lambda: as_list(fresh()), [1, 3, 5, 7]),
    (lambda: torch.jit.script(Scripted())(fresh()), [1, 5, 9, 13]),
    (lambda: [fusable(fresh().float()) for _ in range(4)][-1], [0, 10, 36, 78]),
    (lambda: torch.jit.trace(lambda x: x * 2 + 1, fresh())(fresh() + 1), [3, 7, 11, 15]),
    (lambda: places(fresh(), scale=3), [True, False, True, True, False, True, False, True, False]),
    (lambda: on_host(fresh()).numpy(), [1, 1, 1, 1]),
    (saved_module, [0, 2, 4, 6]),
    (lambda: saved_module("cuda") + fresh(), [0, 4, 8, 12]),
]
for number, (function, values) in enumerate(expected):
    got = function()
    assert (got.tolist() if hasattr(got, "tolist") else got) == values, (number, got)
assert waits(lambda: as_list(fresh())) and not waits(lambda: fusable(fresh()))
