"""An operation runs under the settings of its launch, and in a graph under those of its capture."""

import copy

import torch

whole, values = torch.arange(1, 4, device="cuda"), torch.arange(1, 4)
launches = [lambda x: x / 3, torch.sin, lambda x: x * 0.1, lambda x: torch.full((2,), 0.1, device=x.device)]
for now, later in [
    (torch.float32, torch.float64),
    (torch.float64, torch.float32),
    (torch.float32, torch.half),
]:
    torch.set_default_dtype(now)
    wanted, results = ([launch(x) for launch in launches] for x in (values, whole))
    torch.set_default_dtype(later)
    torch.testing.assert_close([each.cpu() for each in results], wanted)
    assert results[0].cpu().equal(wanted[0])

torch.set_default_dtype(torch.float64)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    thirds = whole / 3
torch.set_default_dtype(torch.float32)
graph.replay()
assert torch.get_default_dtype() == torch.float32 and thirds.tolist() == [1 / 3, 2 / 3, 1]

written = torch.zeros(4, device="cuda").put_(whole, whole.float())  # which a deterministic run refuses
torch.use_deterministic_algorithms(True)
assert written.tolist() == [0, 1, 2, 3]
assert torch.empty(1 << 18, device="cuda").isnan().all()
torch.use_deterministic_algorithms(False)

square = torch.randn(64, 64, device="cuda")
wanted, product = (square @ square).cpu(), square @ square
torch.set_float32_matmul_precision("medium")
with torch.backends.mkldnn.flags(enabled=False):
    assert product.cpu().equal(wanted)
torch.set_float32_matmul_precision("highest")


def drawn():
    torch.manual_seed(0)
    kept, mask = torch.native_dropout(torch.ones(64, device="cuda"), 0.75, True)
    assert kept.equal(mask * 4.0) and 4 < mask.sum() < 32
    return mask.tolist(), torch.rand(2).tolist()


assert drawn() == drawn() and drawn()[1] == torch.rand(2, generator=torch.manual_seed(0)).tolist()
own = torch.Generator("cuda").manual_seed(5)
copies = [copy.deepcopy(own), own.clone_state(), own]
assert {each.device.type for each in copies} == {"cuda"}
assert len({torch.rand(1, device="cuda", generator=each).item() for each in copies}) == 1
