"""torch reads device memory in many ways that are no operation. Each waits, and gets the finished values."""

import copy
import io
import pickle
import warnings

import numpy as np
import torch
from checks import waits

warnings.simplefilter("ignore")  # TorchScript and typed storages are deprecated


def fresh():
    """[0, 2, 4, 6], and still queued."""
    return torch.arange(4, device="cuda") * 2


def loaded_by_function():
    torch.save(fresh(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location=lambda storage, _: storage.cuda(0))


def assigned(side):
    table = torch.zeros(2, 7, dtype=torch.long, device=side)
    table[:, [fresh()[1], fresh()[3]]] = 1
    return table[1].nonzero().flatten()


table, host_table = torch.arange(14, device="cuda").view(2, 7), torch.arange(14).view(2, 7)
expected = [
    (lambda: torch.LongTensor([fresh().argmax()]), [3]),
    (lambda: torch.Tensor([[fresh()[1] / 4], [1]]), [[0.5], [1]]),
    (lambda: torch.BoolTensor([fresh()[0] > 0, fresh()[1] > 0]), [False, True]),
    (lambda: torch.tensor([fresh()[1] * 1j]), [2j]),
    (lambda: torch.tensor((fresh()[1:2], fresh()[2:3]), dtype=torch.half), [2, 4]),
    (lambda: torch.as_tensor([[fresh()[3]]], device="cuda"), [[6]]),
    (lambda: host_table.new([fresh()[3]]), [6]),
    (lambda: table.new([fresh()[3]]), [6]),
    (lambda: table[:, [fresh()[1], fresh()[2]]], [[2, 4], [9, 11]]),
    (lambda: host_table[[fresh()[0], fresh()[0]], [fresh()[1], 3]], [2, 3]),
    (lambda: host_table[0, fresh()[1] : fresh()[2]], [2, 3]),
    (lambda: assigned("cuda"), [2, 6]),
    (lambda: assigned("cpu"), [2, 6]),
    (lambda: torch.sparse_coo_tensor([[fresh()[1]]], [fresh()[3]], (3,)).to_dense(), [0, 0, 6]),
    (lambda: torch.zeros(fresh()[1]).numpy(), [0, 0]),
    (lambda: torch.full((1,), fresh()[3]).numpy(), [6]),
    (lambda: torch.arange(fresh()[1]).numpy(), [0, 1]),
    (lambda: torch.nn.functional.one_hot(torch.tensor(1), fresh()[1]).numpy(), [0, 1]),
    (lambda: np.arange(8)[fresh()[3].__index__()], 6),
    (lambda: loaded_by_function() + fresh(), [0, 4, 8, 12]),
    (lambda: pickle.loads(pickle.dumps(fresh())), [0, 2, 4, 6]),
    (lambda: copy.copy(fresh()), [0, 2, 4, 6]),
    (lambda: fresh().share_memory_() + 1, [1, 3, 5, 7]),
    (lambda: fresh().storage().tolist(), [0, 2, 4, 6]),
    (lambda: fresh().byte().untyped_storage().tolist(), [0, 2, 4, 6]),
    (lambda: list(bytes(fresh().byte().untyped_storage())), [0, 2, 4, 6]),
    (lambda: torch.UntypedStorage(4).copy_(fresh().byte().untyped_storage()).tolist(), [0, 2, 4, 6]),
    (lambda: torch.ByteTensor().set_(fresh().byte().untyped_storage().cpu()).numpy(), [0, 2, 4, 6]),
    (lambda: f"{fresh()} {fresh()[1]:d}", "tensor([0, 2, 4, 6], device='cuda:0') 2"),
    (lambda: repr(fresh()[1:3] / 4), "tensor([0.5000, 1.0000], device='cuda:0')"),
    (lambda: torch.vmap(lambda x: x.cuda() + torch.tensor(1, device="cuda"))(torch.arange(2)), [1, 2]),
    (lambda: torch.func.grad(lambda x: x.cuda().square().sum())(torch.ones(2)).numpy(), [2, 2]),
    (lambda: torch.func.jvp(lambda x: x.cuda() * 3, (torch.ones(1),), (torch.ones(1),))[1], [3]),
    (lambda: torch.vmap(lambda x: x + torch.ones((), device=x.device))(fresh()), [1, 3, 5, 7]),
]
for number, (function, values) in enumerate(expected):
    got = function()
    assert (got.tolist() if hasattr(got, "tolist") else got) == values, (number, got)
pinned = torch.ones(4).pin_memory()
assert pinned[1:].data_ptr() - pinned.untyped_storage().data_ptr() == 4
assert waits(lambda: torch.LongTensor([table[0, 0]]))
